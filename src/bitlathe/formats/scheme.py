"""The user's description of how to quantize."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch

from bitlathe.formats.names import look_up
from bitlathe.formats.numbers import number_named
from bitlathe.formats.routes import ROUTES
from bitlathe.formats.weights import WeightFormat

NARROW_GROUP = 32
LARGEST_GROUP = 1 << 24


@dataclass(frozen=True)
class Scheme:
    """How weights are stored, and how activations meet them.

    Args:
        weights: The number format of the codes, such as `"int8"` or `"int4"`.
        matmul: The route: `"int8"`, `"int8_grouped"`, `"int16"`, `"dequantize"`, or `"auto"` for
            the fastest one on this processor that is safe against activation outliers.
        group_size: How many weights of a row share a scale: a number, `"row"` or `"tensor"`.
            `"auto"` is 32 under 8 bits and `"row"` otherwise.
        offset: Whether a float is added after scaling. `"auto"` adds one under 8 bits.
            Unsigned formats always have one.
    """

    weights: str = "int8"
    _: KW_ONLY
    matmul: str = "auto"
    group_size: int | Literal["auto", "row", "tensor"] = "auto"
    offset: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        number = number_named(self.weights)
        look_up("matmul route", self.matmul, {"auto": None, **ROUTES})
        sized = type(self.group_size) is int and 0 < self.group_size <= LARGEST_GROUP
        if not sized and self.group_size not in ("auto", "row", "tensor"):
            raise ValueError(
                "group_size must be 'auto', 'row', 'tensor' or a whole number from 1 to "
                f"{LARGEST_GROUP}, not {self.group_size!r}"
            )
        if not isinstance(self.offset, bool) and self.offset != "auto":
            raise ValueError(f"offset must be True, False or 'auto', not {self.offset!r}")
        if self.offset is False and not number.signed:
            raise ValueError(f"{self.weights} needs an offset to hold negative weights")


def as_scheme(scheme: Scheme | str) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    if isinstance(scheme, str):
        return Scheme(scheme)
    raise TypeError(f"a scheme is a name such as 'int8' or a bitlathe.Scheme, not {scheme!r}")


def weight_format(scheme: Scheme) -> WeightFormat:
    """Settle the scheme's automatic choices."""
    number = number_named(scheme.weights)
    narrow = number.bits < 8
    named_groups = {"auto": NARROW_GROUP if narrow else None, "row": None, "tensor": None}
    size = scheme.group_size
    group = size if isinstance(size, int) else named_groups[size]
    offset = narrow or not number.signed if scheme.offset == "auto" else scheme.offset
    # bfloat16 has float32's range, and codes are chosen after the scale is rounded to it.
    scale_dtype = torch.bfloat16 if narrow and group is not None else torch.float32
    return WeightFormat(number, group, offset, scale_dtype)
