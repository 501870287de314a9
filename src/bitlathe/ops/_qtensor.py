"""Tensors of codes with one scale and one zero point."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from math import isfinite

import numpy as np
import torch
from torch import Tensor

from bitlathe.formats.names import dtype_name, look_up
from bitlathe.formats.qtypes import CODE_TYPES, CodeType, Grid
from bitlathe.ops._arrays import Array, apply, require_dense

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_LARGEST = torch.finfo(torch.float32).max
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def _code_type(name: object) -> CodeType:
    return look_up("quantized type", name, CODE_TYPES)


def _floats(x: object) -> Tensor:
    x = require_dense("what is quantized", x)
    if not x.is_floating_point():
        raise TypeError(f"only float tensors can be quantized, not {dtype_name(x.dtype)}")
    return x.detach() if x.dtype in _FLOATS else x.detach().float()


def grid_of(role: str, qtype: object) -> Grid:
    if not isinstance(qtype, QType):
        raise TypeError(f'{role} must be a QType, such as QType("qint8", 0.1), not {qtype!r}')
    return qtype._grid


@dataclass(frozen=True)
class QType:
    """Codes that stand for `(code - zero_point) * scale`. The scale is rounded to float32.

    `dtype` is "qint8", "quint8", "qint32", "qint4" or "quint4". Signed types have zero point 0.
    """

    dtype: str
    scale: float
    zero_point: int = 0

    def __post_init__(self) -> None:
        codes = _code_type(self.dtype)
        if not hasattr(self.scale, "__float__"):
            raise TypeError(f"scale must be a number, not {self.scale!r}")
        scale = float(np.float32(float(self.scale))) if 0 < self.scale <= _LARGEST else 0.0
        if scale == 0:
            raise ValueError(f"scale must be positive and finite in float32, not {self.scale}")
        try:
            zero_point = operator.index(self.zero_point)
        except TypeError:
            raise TypeError(f"zero_point must be an integer, not {self.zero_point!r}") from None
        if not 0 <= zero_point <= (0 if codes.lowest else codes.highest):
            allowed = "0" if codes.lowest else f"from 0 to {codes.highest}"
            raise ValueError(f"the zero_point of {codes} must be {allowed}, not {zero_point}")
        object.__setattr__(self, "scale", scale)
        object.__setattr__(self, "zero_point", zero_point)

    @classmethod
    def from_range(cls, dtype: str, x: Tensor) -> QType:
        """The finest type that covers both zero and every value of `x`."""
        codes, x = _code_type(dtype), _floats(x)
        low, high = map(float, x.aminmax()) if x.numel() else (0.0, 0.0)
        if not (isfinite(low) and isfinite(high)):
            raise ValueError("a tensor that holds NaN or infinity has no range to cover")
        low, high = min(low, 0.0), max(high, 0.0)
        span = max(high, -low) if codes.lowest else high - low
        scale = max(span / codes.highest, torch.finfo(torch.float32).tiny) if span else 1.0
        return cls(dtype, scale, 0 if codes.lowest else round(-low / scale))

    def quantize(self, x: Tensor) -> QTensor:
        """Round `x / scale`, ties away from zero, and saturate. NaN gives the lowest code."""
        x = _floats(x)
        return QTensor._of(apply("identity", [Array(x, x.shape)], self._grid), self)

    @property
    def _grid(self) -> Grid:
        return Grid(CODE_TYPES[self.dtype], self.scale, self.zero_point)


class QTensor:
    """Integer codes and their `QType`.

    4-bit codes are packed into new memory. Wider codes of the type's own dtype are shared, with
    their strides, and not copied.
    """

    def __init__(self, codes: Tensor, qtype: QType) -> None:
        grid, codes = grid_of("qtype", qtype), require_dense("codes", codes)
        type = grid.codes
        if codes.dtype not in _INTEGERS:
            raise TypeError(
                f"codes must be integers, not {dtype_name(codes.dtype)}; "
                "QType.quantize makes codes from floats"
            )
        if codes.numel() and (type.is_packed or codes.dtype != type.dtype):
            highest = type.lowest + (1 << type.bits) - 1
            for code in map(int, codes.aminmax()):
                if not type.lowest <= code <= highest:
                    raise ValueError(
                        f"{type} codes run from {type.lowest} to {highest}: not {code}"
                    )
        # A view of our own, so that reshaping the caller's tensor in place cannot change this one.
        self._array = Array(type.pack(codes.to(type.dtype).detach()), codes.shape, grid)
        self._qtype = qtype

    @classmethod
    def _of(cls, array: Array, qtype: QType) -> QTensor:
        tensor = cls.__new__(cls)
        tensor._array, tensor._qtype = array, qtype
        return tensor

    @property
    def qtype(self) -> QType:
        return self._qtype

    @property
    def codes(self) -> Tensor:
        """One code for each element: int8, uint8 or int32."""
        return self._qtype._grid.codes.unpack(self._array.stored.detach(), self._array.shape)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._array.shape)

    @property
    def device(self) -> torch.device:
        return self._array.stored.device

    @property
    def nbytes(self) -> int:
        return self._array.stored.nbytes

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, computed in float32 and then rounded to `dtype`."""
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dequantize gives floats, not {dtype_name(dtype)}")
        computed = dtype if dtype in _FLOATS else torch.float32
        return apply("identity", [self._array], computed).stored.to(dtype)

    def requantize(self, qtype: QType) -> QTensor:
        """`qtype.quantize(self.dequantize())`, without the floats in between."""
        return QTensor._of(apply("identity", [self._array], grid_of("qtype", qtype)), qtype)

    def to(self, device: torch.device | str) -> QTensor:
        stored = self._array.stored.to(torch.device(device))
        return QTensor._of(self._array._replace(stored=stored), self._qtype)

    def __repr__(self) -> str:
        return f"QTensor(shape={tuple(self.shape)}, {self._qtype})"
