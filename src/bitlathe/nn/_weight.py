"""A quantized weight that still looks like a float tensor.

Handlers meet it at two levels. `_functions.py` catches whole calls such as `F.linear`, which is
the cheap way. `_operators.py` sees whatever torch's own code does with it, and decodes the weight
for any operator that it has no better answer to.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from bitlathe.compat.torch import has_dispatch_mode, wrapper_subclass
from bitlathe.fit.inputs import Inputs
from bitlathe.formats.canonical import Header, read_header
from bitlathe.formats.default import ROWS, Use
from bitlathe.formats.scheme import Scheme
from bitlathe.formats.weights import Coded
from bitlathe.nn._read_only import refuse_write
from bitlathe.ops._qweight import QWeight
from bitlathe.ops._registry import DEQUANTIZE_OP, header_of

Handler = Callable[..., Any]  # returns NotImplemented to decline
FUNCTIONS: dict[object, Handler] = {}
# Called once, when a program first has a quantized parameter. One that has none is left alone.
AT_FIRST_USE: list[Callable[[], None]] = []


def handles_function(*functions: object) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        FUNCTIONS.update(dict.fromkeys(functions, handler))
        return handler

    return register


@dataclass(frozen=True)
class Arrangement:
    """How a layer's weight becomes `[*stack, outputs, inputs]`: permute by `axes`, then reshape."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    stored: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], *, transposed: bool = False) -> "Arrangement":
        """Matrices as they stand, or with their last two axes swapped."""
        *stack, outputs, inputs = range(len(shape))
        axes = (*stack, inputs, outputs) if transposed else (*stack, outputs, inputs)
        return cls(tuple(shape), axes, tuple(shape[axis] for axis in axes))

    @property
    def use(self) -> Use:
        return ROWS

    def to_stored(self, weight: Tensor) -> Tensor:
        return weight.permute(self.axes).reshape(self.stored)

    def to_logical(self, stored: Tensor) -> Tensor:
        permuted = stored.reshape([self.shape[axis] for axis in self.axes])
        return permuted.permute([self.axes.index(axis) for axis in range(len(self.axes))])

    def permuted(self, order: list[int]) -> "Arrangement":
        shape = tuple(self.shape[axis] for axis in order)
        return Arrangement(shape, tuple(order.index(axis) for axis in self.axes), self.stored)


class RecurrentArrangement(Arrangement):
    @property
    def use(self) -> Use:
        return Use("recurrent")


class QuantizedWeight(Tensor):
    """A read-only tensor with a layer's shape and float type, around one `QWeight`."""

    _qweight: QWeight
    _arrangement: Arrangement
    _error: float | None  # relative to the float weight, where that was seen
    _parts: dict[tuple[int, int | None], QWeight]  # matrices of a stack, shared with views
    _packed: Tensor  # the buffer of `_qweight`, under the name by which tracers follow it
    _matrix_axes: tuple[int, ...] | None  # None unless it is one matrix, transposed or not

    _dispatch: ClassVar[Handler]

    def __new__(
        cls, qweight: Any, arrangement: Any = None, *_: object, **__: object
    ) -> "QuantizedWeight":
        shape = qweight.shape if isinstance(qweight, Tensor) else arrangement.shape
        with torch.inference_mode(False):  # it must serve inside that mode and outside
            return wrapper_subclass(cls, shape, dtype=qweight.dtype, device=qweight.device)

    def __init__(
        self,
        qweight: "QWeight | QuantizedWeight",
        arrangement: Any = None,
        error: float | None = None,
        *,
        requires_grad: bool = False,
    ) -> None:
        """Code that moves a parameter calls `type(parameter)(moved, requires_grad=...)`."""
        if isinstance(qweight, QuantizedWeight):
            self._hold(qweight._qweight, qweight._arrangement, qweight._error)
            as_parameter(self)
        elif isinstance(qweight, Tensor):
            refuse_write()
        else:
            self._hold(qweight, arrangement, error)

    def _hold(self, qweight: QWeight, arrangement: Arrangement, error: float | None) -> None:
        self._qweight, self._arrangement, self._error = qweight, arrangement, error
        self._parts = {}
        self._packed = qweight._buffer
        is_matrix = len(arrangement.shape) == len(arrangement.stored) == 2
        self._matrix_axes = arrangement.axes if is_matrix else None

    def _become(self, other: "QuantizedWeight") -> None:
        """Take the numbers of a weight of the same shape. Layers that share this one follow."""
        other = other._converted(self.dtype, self.device)
        self._hold(other._qweight, other._arrangement, other._error)

    def _around(self, buffer: Tensor) -> "QuantizedWeight":
        """A weight of the same shape and format with these packed bytes."""
        qweight = QWeight(self._qweight._header, buffer)
        return QuantizedWeight(qweight, self._arrangement, self._error)

    def _viewed(self, arrangement: Arrangement) -> "QuantizedWeight":
        view = QuantizedWeight(self._qweight, arrangement, self._error)
        view._parts = self._parts
        return view

    def _converted(
        self, dtype: torch.dtype, device: torch.device, *, copy: bool = False
    ) -> "QuantizedWeight":
        """A cast changes only the type that the weight stands for: scales keep their precision."""
        with torch.inference_mode(False):
            buffer = self._packed.to(device, copy=copy)
        qweight = QWeight(replace(self._qweight._header, dtype=dtype), buffer)
        return QuantizedWeight(qweight, self._arrangement, self._error)

    def _matrices(self, start: int, stop: int | None = None) -> QWeight:
        """Entry `start` of the stack's first axis, or its entries up to `stop`."""
        part = self._parts.get((start, stop))
        if part is None:
            count, *rest = self._arrangement.stored
            entries = self._packed.view(count, -1)[start : stop or start + 1]
            shape = tuple(rest) if stop is None else (stop - start, *rest)
            part = QWeight(replace(self._qweight._header, shape=shape), entries.flatten())
            if type(entries) is Tensor and not has_dispatch_mode():
                self._parts[start, stop] = part  # a tracer must see the slice made every time
        return part

    def _gathered(self, indices: Tensor) -> QWeight:
        """A copy of these entries of the stack's first axis."""
        count, *rest = self._arrangement.stored
        header = replace(self._qweight._header, shape=(len(indices), *rest))
        return QWeight(header, self._packed.view(count, -1)[indices].flatten())

    def dequantize(self) -> Tensor:
        """The weight as an ordinary tensor."""
        stored = DEQUANTIZE_OP(self._packed, self._qweight._description, self._qweight.dtype)
        return self._arrangement.to_logical(stored)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({list(self.shape)}, {self._qweight._header.format}, {self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        copy = self._converted(self.dtype, self.device, copy=True)
        return as_parameter(copy) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return _unpickle, (self._qweight, self._arrangement, self._error, is_parameter)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, Arrangement]]:
        return ["_packed"], (self._qweight._description, self._arrangement)

    def _stable_hash_for_caching(self) -> str:
        """All that a graph compiled for this weight depends on, for Inductor's disk cache."""
        return f"{self._qweight._description} {self._arrangement} {self.device}"

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[str, Arrangement], size: object, stride: object
    ) -> "QuantizedWeight":
        description, arrangement = context
        return QuantizedWeight(QWeight(header_of(description), inner["_packed"]), arrangement)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch.DisableTorchFunctionSubclass():
            if func in FUNCTIONS:
                result = FUNCTIONS[func](*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls._dispatch(func, args, kwargs or {})


def as_parameter(weight: QuantizedWeight) -> QuantizedWeight:
    """Make `weight` pass for a frozen `nn.Parameter`, which is a mark on a tensor subclass."""
    weight._is_param = True
    while AT_FIRST_USE:
        AT_FIRST_USE.pop()()
    return weight


def _unpickle(
    qweight: QWeight, arrangement: Arrangement, error: float | None, is_parameter: bool
) -> QuantizedWeight:
    weight = QuantizedWeight(qweight, arrangement, error)
    return as_parameter(weight) if is_parameter else weight


def quantize_weight(
    weight: Tensor, scheme: Scheme, arrangement: Arrangement, inputs: list[Inputs] | None = None
) -> QuantizedWeight:
    stored = arrangement.to_stored(weight.detach())
    qweight = QWeight._fit(stored, scheme, inputs, use=arrangement.use)
    return as_parameter(QuantizedWeight(qweight, arrangement, _relative_error(qweight, stored)))


def weight_from_bytes(data: Tensor, arrangement: Arrangement) -> QuantizedWeight:
    """Read a weight as state dicts hold it. Its shape is checked before anything is allocated."""
    header_for(data, arrangement)
    return as_parameter(QuantizedWeight(QWeight._from_canonical(data), arrangement))


def weight_from_coded(header: Header, coded: Coded, arrangement: Arrangement) -> QuantizedWeight:
    qweight = QWeight._from_coded(_fitting(header, arrangement), coded)
    return as_parameter(QuantizedWeight(qweight, arrangement))


def header_for(data: Tensor, arrangement: Arrangement) -> Header:
    """The header of a stored weight, which must have the shape that the layer needs."""
    return _fitting(read_header(data)[0], arrangement)


def _fitting(header: Header, arrangement: Arrangement) -> Header:
    if header.shape != arrangement.stored:
        raise ValueError(
            f"size mismatch: the stored weight has shape {list(header.shape)}, "
            f"and the layer needs {list(arrangement.stored)}"
        )
    return header


def _relative_error(qweight: QWeight, original: Tensor) -> float:
    """The root mean square of the error over that of the weight."""
    absmax = max(abs(float(extreme)) for extreme in original.aminmax())
    if not absmax:
        return 0.0
    squares = torch.zeros(2, dtype=torch.float32, device=original.device)
    decoded = qweight.dequantize(torch.float32).flatten(0, -2)
    rows = max(1, (1 << 18) // decoded.shape[1])
    for ours, theirs in zip(decoded.split(rows), original.flatten(0, -2).split(rows), strict=True):
        scaled = theirs.float() / absmax  # squares of the largest weights would overflow
        squares += torch.stack([ours.div_(absmax).sub_(scaled).norm(), scaled.norm()]).square()
    return float((squares[0] / squares[1]).sqrt())
