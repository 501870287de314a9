"""Running a model on fake tensors, to list its operators over buffers and views.

Fake tensors know their strides and storage, so views need no rules of their own, and an in-place
operator on part of a buffer stays in place. One that overwrites a whole buffer gets a new one.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.nn import Parameter

from bitlathe.compat.dynamo import (
    FakeTensor,
    FakeTensorMode,
    ShapeEnv,
    detect_fake_mode,
    faking,
    guard_scalar,
    symbols_of,
)
from bitlathe.compat.torch import GROUPED_MM, TorchDispatchMode, tree_leaves
from bitlathe.graph import interrupts
from bitlathe.graph.layouts import is_kept_whole, preferred_layout
from bitlathe.graph.nodes import Call, Graph, Node, views_in
from bitlathe.graph.sizes import SYMBOLIC, size_of, stride_of
from bitlathe.graph.views import Buffer, View
from bitlathe.nn._weight import QuantizedWeight

aten = torch.ops.aten
# In-place operators that are pointwise, but which torch may not tag so.
_POINTWISE = {aten.copy_, aten.fill_, aten.zero_, aten.masked_fill_, aten.threshold_}
_POINTWISE |= {aten.hardswish_, aten.hardsigmoid_, aten.hardtanh_, aten.leaky_relu_}
_POINTWISE |= {aten.elu_, aten.celu_, aten.gelu_, aten.silu_, aten.mish_}
_SCATTERS = {aten.index_put_, aten.index_add_, aten.scatter_, aten.scatter_add_}
# By name, since a release of torch may lack it.
_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
_MOVES_STORAGE = (aten.set_, aten.resize_, aten.resize_as_)


class UntraceableError(Exception):
    """The graph does something that buffers and views cannot express."""


# Runs something on stand-ins for the arguments, and returns its results in a flat list.
Program = Callable[["Recorder", list[Any]], Sequence[Any]]


def trace(program: Program, examples: Sequence[Any]) -> Graph:
    """`examples` are tensors, real or fake, and every symbolic size that they have."""
    try:
        return _trace(program, examples, Recorder(rearranges=True))
    except Exception:  # the model may rely on PyTorch's strides, as `view` does
        return _trace(program, examples, Recorder(rearranges=False))


def _trace(program: Program, examples: Sequence[Any], recorder: "Recorder") -> Graph:
    fake_mode = detect_fake_mode(examples) or FakeTensorMode()
    with faking(fake_mode):
        arguments = [recorder.argument(index, value) for index, value in enumerate(examples)]
        with recorder:
            results = program(recorder, arguments)
        described = recorder.describe(results)
    given = [buffer for buffer in recorder.buffers.values() if buffer.argument is not None]
    given = [
        x for x in given if x.is_mutated or not isinstance(examples[x.argument or 0], Parameter)
    ]
    if any(buffer.is_mutated for buffer in given):  # arguments may be views of one another
        for buffer in given:
            buffer.is_mutated = True
    symbols = {
        symbol: index
        for index, value in enumerate(examples)
        if isinstance(value, torch.SymInt)
        for symbol in symbols_of(value)
    }
    sizes = fake_mode.shape_env
    graph = Graph(recorder.calls, described, symbols, _assumed(sizes, symbols))
    # A size may have turned out to be fixed, or equal to another, after calls had used its symbol.
    learnt = {x: value for x in symbols if sizes and (value := sizes.replace(x)) != x}
    return graph.substituted(learnt) if learnt else graph


def _assumed(sizes: ShapeEnv | None, symbols: Collection[sympy.Symbol]) -> tuple[Any, ...]:
    """All that tracing took to be true of these symbols."""
    if sizes is None:
        return ()
    facts = [guard.expr for guard in sizes.guards]
    for symbol in symbols:
        bounds = sizes.var_to_range[symbol]
        facts += [sympy.Ge(symbol, bounds.lower)] if bounds.lower.is_Integer else []
        facts += [sympy.Le(symbol, bounds.upper)] if bounds.upper.is_Integer else []
        facts.append(sympy.Eq(symbol, sizes.replace(symbol)))
    return tuple(dict.fromkeys(x for x in facts if x.free_symbols and x.free_symbols <= {*symbols}))


class Recorder(TorchDispatchMode):
    """If it `rearranges`, results may lie as suits the kernels rather than as in PyTorch."""

    def __init__(self, *, rearranges: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rearranges = rearranges
        self.calls: list[Node] = []
        self.buffers: dict[torch.UntypedStorage, Buffer] = {}
        # Under other strides a `reshape` may copy where it was a view, or the reverse.
        self.aliasing_changed: set[torch.UntypedStorage] = set()
        self.has_rearranged = False
        self.passed_through: Tensor | None = None  # by the last dropout that dropped nothing

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch would stop using other threads' compiled code for as long as we trace."""
        return True

    def argument(self, index: int, example: Any, *, is_packed: bool = False) -> Any:
        """A stand-in that has a buffer of its own, and starts at the start of it."""
        if isinstance(example, QuantizedWeight):
            (name,), context = example.__tensor_flatten__()
            inner = {name: self.argument(index, example._packed, is_packed=True)}
            return QuantizedWeight.__tensor_unflatten__(inner, context, None, None)
        if isinstance(example, torch.SymInt):
            return example
        if not isinstance(example, Tensor):
            raise UntraceableError(f"it takes a {type(example).__name__}")
        _require_plain(example)
        tensor = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype)
        buffer = self._new_buffer(tensor)
        buffer.argument, buffer.is_packed = index, is_packed
        return tensor

    def restrided(self, result: Any, strides: Sequence[Any]) -> Any:
        """A result with these strides, unless it is an argument or broadcast."""
        view, wanted = self.describe(result), tuple(map(stride_of, strides))
        moving = [axis for axis, size in enumerate(view.shape) if size != 1]
        same = all(view.strides[axis] == wanted[axis] for axis in moving)
        if same or view.buffer.is_given or 0 in wanted:
            return result
        return result.new_empty_strided(result.shape, strides).copy_(result)

    def describe(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(self.describe, value))
        if isinstance(value, dict):
            return {name: self.describe(item) for name, item in value.items()}
        if isinstance(value, SYMBOLIC):
            return size_of(value) if isinstance(value, torch.SymInt) else guard_scalar(value)
        if not isinstance(value, Tensor):
            return value
        _require_plain(value)
        shape, strides = tuple(map(size_of, value.shape)), tuple(map(stride_of, value.stride()))
        if not isinstance(value, FakeTensor):
            return View(
                Buffer(value.dtype, value.numel(), constant=value), value.dtype, shape, strides
            )
        buffer = self.buffers[value.untyped_storage()]
        return View(buffer, value.dtype, shape, strides, size_of(value.storage_offset()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if QuantizedWeight in types:
            return NotImplemented
        if func.namespace == "prim" or str(kwargs.get("device")) == "meta":  # no arithmetic
            return func(*args, **kwargs)
        if func is aten.dropout.default and not (args[1] and args[2]):
            self.passed_through = args[0]
            return args[0]  # as eagerly, where a later write reaches it; torch's tracers copy it
        if _is_composite(func) and not is_kept_whole(func, args):
            with self:
                return func.decompose(*args, **kwargs)
        if func is aten.lift_fresh.default:
            func = aten.lift_fresh_copy.default
        if func.overloadpacket in _MOVES_STORAGE:
            raise UntraceableError(f"{func} moves a tensor's storage")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            restrides = func is aten.as_strided.default
            is_given = (restrides or not func.is_view) and self.describe(args[0]).buffer.is_given
            if is_given or (restrides and self.has_rearranged):
                raise UntraceableError(f"{func} depends on how its input is stored")
            if isinstance(args[0], FakeTensor):
                return func(*args, **kwargs)
        interrupts.deliver()
        # Comparing open sizes tells the tracer that they are equal.
        if func.name() == _ATTENTION and args[1].shape[:3] != args[2].shape[:3]:
            raise UntraceableError("its keys and values differ in number")
        call = Call((), func, self.describe(args), self.describe(kwargs))
        result = _fake_result(func, args, kwargs)
        if func._schema.is_mutable:
            self._record_mutation(call, args, result)
            return result
        if self.rearranges:
            usual, result = result, preferred_layout(call, result)
            self.has_rearranged |= result is not usual
        self._record(call, result)
        return result

    def _record(self, call: Call, result: Any) -> None:
        outs = []
        for leaf in tree_leaves(result):
            is_new = isinstance(leaf, Tensor) and leaf.untyped_storage() not in self.buffers
            if is_new:
                self._new_buffer(leaf)
            outs.append(self.describe(leaf) if is_new else None)
        reads_data = torch.Tag.data_dependent_output in call.op.tags
        if reads_data or any(map(_is_unknown, tree_leaves(result))):
            raise UntraceableError(f"what {call.op} returns depends on the data")
        has_effects = call.has_effects or result is None or _draws_random_numbers(call)
        if has_effects or any(outs):
            self.calls.append(replace(call, out=tuple(outs), has_effects=has_effects))

    def _record_mutation(self, call: Call, args: Any, result: Any) -> None:
        schema, values = call.op._schema.arguments, call.arguments()
        written = [values[a.name] for a in schema if a.alias_info and a.alias_info.is_write]
        targets = [view for view in tree_leaves(written) if isinstance(view, View)]
        if self.has_rearranged and any(
            self.buffers[x] is view.buffer for x in self.aliasing_changed for view in targets
        ):
            raise UntraceableError("it writes through a view that other strides turn into a copy")
        is_pointwise = torch.Tag.pointwise in call.op.tags or call.op.overloadpacket in _POINTWISE
        if (
            (is_pointwise or call.op.overloadpacket in _SCATTERS)
            and len(targets) == 1
            and targets[0] is call.args[0]
        ):
            buffer = targets[0].buffer
            # torch refuses some inputs that overlap the output, so it has to see them.
            overlaps = any(x.buffer is buffer and x != targets[0] for x in views_in(call))
            is_own = not (buffer.is_given or overlaps or targets[0].repeated_axes)
            if is_own and targets[0].is_whole:
                del self.buffers[args[0].untyped_storage()]
                self._record(replace(call, overwrites=True), args[0])
                return
            call = replace(call, writes_part=is_own and is_pointwise)
        for view in targets:
            view.buffer.is_mutated = True
        self._record(replace(call, has_effects=True), result)

    def _new_buffer(self, tensor: Tensor) -> Buffer:
        _require_plain(tensor)
        storage = tensor.untyped_storage()
        extent = zip(map(size_of, tensor.shape), map(stride_of, tensor.stride()), strict=True)
        last = sum((size - 1) * stride for size, stride in extent) + size_of(
            tensor.storage_offset()
        )
        elements = 0 if size_of(tensor.numel()) == 0 else size_of(last + 1)
        self.buffers[storage] = Buffer(tensor.dtype, elements)
        return self.buffers[storage]


def _fake_result(op: Any, args: Any, kwargs: Any) -> Any:
    """A fake grouped product insists on bfloat16, as a GPU does. On a CPU any float will do."""
    if op is GROUPED_MM and (args[0].dim(), args[1].dim()) == (2, 3):
        return args[0].new_empty(args[0].shape[0], args[1].shape[2])
    return op(*args, **kwargs)


def _is_composite(op: Any) -> bool:
    return bool(op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))


def _draws_random_numbers(call: Call) -> bool:
    may_draw = torch.Tag.nondeterministic_seeded in call.op.tags
    return may_draw and call.arguments().get("dropout_p") != 0


def _is_unknown(value: Any) -> bool:
    sizes = value.shape if isinstance(value, Tensor) else [value]
    return any(isinstance(size, SYMBOLIC) and not size.node.has_hint() for size in sizes)


def _require_plain(tensor: Tensor) -> None:
    if tensor.device.type != "cpu":
        raise UntraceableError(f"it has a tensor on {tensor.device}")
    unusual = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized
    if unusual or tensor.is_conj() or tensor.is_neg():
        raise UntraceableError("it has a tensor that is not plainly strided")
    if type(tensor) not in (FakeTensor, Tensor, Parameter):
        raise UntraceableError(f"it has a {type(tensor).__name__}")
