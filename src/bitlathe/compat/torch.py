"""torch's private names, each with a public way round. Those of its tracers are in `dynamo`.

Not listed are the names that torch's guide to extending it tells libraries to use, since they have
no other spelling: `__torch_dispatch__` and its mode, an operator's `_schema`, the dictionaries in
which a module keeps its parameters and hooks, `Module._apply`, and the mark of a parameter.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from bitlathe.compat import find, in_place_of, private, warn_of_missing

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode") or object

T = TypeVar("T")


def _adapted(path: str, adapt: Callable[[Any], T], way_round: Any) -> T:
    """For a name that needs other arguments than its way round does."""
    found = find(path)
    return in_place_of(path, way_round) if found is None else adapt(found)


# Who else follows the operators. Where torch cannot tell us, we assume that somebody does, and
# every call passes through its dispatcher.


def _perhaps() -> bool:
    return True


def _takes_gradients(functorch: Any) -> Callable[[], bool]:
    grad, levels = functorch.TransformType.Grad, functorch.get_interpreter_stack
    return lambda: any(level.key() == grad for level in levels() or ())


has_dispatch_mode = private("torch._C:_len_torch_dispatch_stack", _perhaps)
is_jit_tracing = private("torch._C:_is_tracing", _perhaps)
is_func_transform_active = private("torch._C:_are_functorch_transforms_active", _perhaps)
is_func_grad_active: Callable[[], bool] = _adapted(
    "torch._C:_functorch.get_interpreter_stack",
    lambda _: _takes_gradients(find("torch._C:_functorch")),
    is_func_transform_active,
)
is_forward_ad_active: Callable[[], bool] = _adapted(
    "torch.autograd.forward_ad:_current_level",
    lambda _: lambda: torch.autograd.forward_ad._current_level >= 0,
    _perhaps,
)
has_global_forward_hooks: Callable[[], bool] = _adapted(
    "torch.nn.modules.module:_global_forward_hooks", lambda hooks: hooks.__len__, _perhaps
)
has_global_forward_pre_hooks: Callable[[], bool] = _adapted(
    "torch.nn.modules.module:_global_forward_pre_hooks", lambda hooks: hooks.__len__, _perhaps
)


def _in_new_thread(function: Callable[[], T]) -> T:
    """Modes and transforms belong to the thread that entered them."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def _within(path: str) -> Callable[[Callable[[], Any]], Any]:
    def call(context: Any, function: Callable[[], T]) -> T:
        with context():
            return function()

    return _adapted(path, lambda context: partial(call, context), _in_new_thread)


_without_modes = _within("torch._C:_DisableTorchDispatch")
_without_transforms = _within("torch._C:_DisableFuncTorch")


def unobserved(function: Callable[[], T]) -> T:
    """Call it where no dispatch mode or transform sees it, so that its tensors are real."""
    return _without_modes(partial(_without_transforms, function))  # type: ignore[no-any-return]


def _hidden_from_dynamo(function: Callable[..., T]) -> Callable[..., T]:
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


# Unlike the public decorator, the private one imports nothing until the function is called.
hidden_from_dynamo: Callable[[Callable[..., Any]], Callable[..., Any]] = (
    find("torch._compile:_disable_dynamo") or _hidden_from_dynamo
)

# Autocast

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


@contextmanager
def _autocast_off() -> Iterator[None]:
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


is_any_autocast_enabled: Callable[[], bool] = private(
    "torch._C:_is_any_autocast_enabled",
    lambda: any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)),
)
autocast_off: Callable[[], AbstractContextManager[None]] = private(
    "torch._C:_DisableAutocast", _autocast_off
)

# Shortcuts past the dispatcher, which torch keeps for the code that its own compiler generates.


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _alias(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return base.new_empty(0).set_(
        base.untyped_storage(), base.storage_offset() + offset, shape, strides
    )


def _layout_check(*examples: Tensor) -> Callable[..., bool]:
    def layout(x: Tensor, kind: type[Tensor]) -> object:
        if type(x) is not kind or x.layout != torch.strided or x.is_nested:
            return None
        flags = x.requires_grad, x.is_neg(), x.is_conj(), x.is_inference()
        modes = torch.is_inference_mode_enabled(), is_any_autocast_enabled()
        return x.dtype, x.device, x.shape, x.stride(), flags, modes

    kinds = [*map(type, examples)]
    expected = [*map(layout, examples, kinds)]
    return lambda *tensors: [*map(layout, tensors, kinds)] == expected


empty_strided_cpu = private("torch._C._dynamo.guards:_empty_strided_cpu", _empty_strided)
# A tensor on the same storage that is no view: it is cheap to make, and Dynamo tracks no base.
alias = private("torch._C._dynamo.guards:_reinterpret_tensor", _alias)
# Equal for as long as a dictionary is unchanged. The way round never says that it is.
dict_version = private("torch._C._dynamo.guards:dict_version", lambda _: object())
# Makes a test of whether tensors are like these in class, dtype, device, shape, strides and flags.
layout_check: Callable[..., Callable[..., bool]] = _adapted(
    "torch._C._dynamo.guards:TensorGuards",
    lambda guards: lambda *x: guards(*x, dynamic_dims_sizes=None, dynamic_dims_strides=None).check,
    _layout_check,
)


def _no_scaled_mm(*_: Any, **__: Any) -> Tensor:
    raise NotImplementedError("torch has no float8 product")  # so the next candidate serves


scaled_mm = private("torch:_scaled_mm", _no_scaled_mm)

# Tensor subclasses


def _wrapper_subclass(
    cls: type[T],
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    offset: Any = 0,
    **options: Any,
) -> T:
    """It has memory of its own, but a page that is never touched costs nothing."""
    strides = strides or torch.empty(shape, device="meta").stride()
    extent = offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    like = torch.empty(max(extent, 0), **options).as_strided(shape, strides, offset)
    return like.detach().as_subclass(cls)  # type: ignore[type-var]


# A tensor of that class with a shape and no values, whose operators reach `__torch_dispatch__`.
wrapper_subclass = private("torch:Tensor._make_wrapper_subclass", _wrapper_subclass)


def _pass_on(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with torch.DisableTorchFunctionSubclass():
        return function(*args, **kwargs or {})


# The `__torch_function__` of a subclass that does all its work in `__torch_dispatch__`.
NO_TORCH_FUNCTION: Any = find("torch._C:_disabled_torch_function_impl") or classmethod(_pass_on)

# torch's fused attention layers. If they are gone, nothing calls them, and nothing need catch them.
FUSED_ATTENTION = find("torch:_native_multi_head_attention")
FUSED_ENCODER_LAYER = find("torch:_transformer_encoder_layer_fwd")
# Likewise, three operators.
TO_COPY = find("torch:ops.aten._to_copy.default")
GROUPED_MM = find("torch:ops.aten._grouped_mm.default")
UNSAFE_VIEW = find("torch:ops.aten._unsafe_view.default")


def run_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the operator as the others that it is made of. NotImplemented if that cannot be done."""
    key, run = torch.DispatchKey.CompositeImplicitAutograd, getattr(operator, "_op_dk", None)
    if not operator.has_kernel_for_dispatch_key(key):
        return NotImplemented
    if run is None:
        warn_of_missing("torch:OpOverload._op_dk")
        return NotImplemented
    return run(key, *args, **kwargs)


def base_of(view: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    base: Tensor | None = getattr(view, "_base", None)
    return view if base is None else base


# Modules


class _BoundHook(partial[Any]):
    """Unlike torch's, it keeps its module alive until the garbage collector finds the two."""


# `BoundHook(function, module)` is a method for that one module, which can be copied and pickled.
BoundHook: type[Any] = find("torch.nn.modules.module:_WrappedHook") or _BoundHook
CAN_REPLACE_CALLS = hasattr(nn.Module, "_compiled_call_impl") and hasattr(nn.Module, "_call_impl")


def relist_parameters(module: nn.Module) -> None:
    """torch's recurrent modules keep a second list of them, which would hold on to old ones."""
    names = ("_init_flat_weights", "_flat_weight_refs", "_flat_weights")
    if isinstance(module, nn.RNNBase) and all(hasattr(module, name) for name in names):
        module._init_flat_weights()
        # A meta tensor is filled by swapping it, which torch refuses if it has a weak reference.
        pairs = zip(module._flat_weight_refs, module._flat_weights, strict=True)
        module._flat_weight_refs = [None if w is None or w.is_meta else ref for ref, w in pairs]


def padding_edges(convolution: nn.Module) -> Sequence[int] | None:
    """Its padding as `F.pad` takes it. Without that, torch's own `forward` has to pad."""
    edges: Sequence[int] | None = vars(convolution).get("_reversed_padding_repeated_twice")
    if edges is None:
        warn_of_missing("torch.nn:Conv2d._reversed_padding_repeated_twice")
    return edges


def replace_call(module: nn.Module, call: Callable[..., Any]) -> None:
    """Send `module(...)` there, as `Module.compile` does. Copies and pickles go without."""
    module._compiled_call_impl = call


def replaced_call(module: nn.Module) -> Callable[..., Any] | None:
    return getattr(module, "_compiled_call_impl", None)


def call_eagerly(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`module(...)` with its hooks, as if its call had not been replaced."""
    return module._call_impl(*args, **kwargs)


# Nested containers. The ways round know only tuples, lists and mappings.


def _leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, tuple | list | Mapping):
        return [tree]
    branches = tree.values() if isinstance(tree, Mapping) else tree
    return [leaf for branch in branches for leaf in _leaves(branch)]


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _mapped(change, branch) for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        make: Any = getattr(tree, "_make", type(tree))  # named tuples have the former
        return make([_mapped(change, branch) for branch in tree])
    return change(tree)


tree_leaves = private("torch.utils._pytree:tree_leaves", _leaves)
tree_map = private("torch.utils._pytree:tree_map", _mapped)


def tree_map_only(kinds: Any, change: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(lambda leaf: change(leaf) if isinstance(leaf, kinds) else leaf, tree)
