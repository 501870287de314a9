"""The user's description of how to quantize."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import numpy as np
import torch

from bitlathe.formats.catalog import number_named
from bitlathe.formats.default import ROWS, Use, default_format, with_subscales
from bitlathe.formats.names import look_up
from bitlathe.formats.numbers import Integer
from bitlathe.formats.rotation import Rotation
from bitlathe.formats.routes import ROUTES
from bitlathe.formats.weights import WeightFormat

NARROW_GROUP = 32
LARGEST_GROUP = 1 << 24
LARGEST_RANK = 1024


@dataclass(frozen=True)
class Scheme:
    """How weights are stored, and how activations meet them.

    Args:
        weights: The number format of the codes, such as `"int8"`, `"int4"`, `"nf4"` or `"fp8"`.
            An alias is replaced by the full name.
        matmul: The route: `"int8"`, `"int8_grouped"`, `"int16"`, `"fp8"`, `"fp16"`,
            `"bf16"`, `"dequantize"`, or `"auto"` for the fastest one on this processor that is safe
            against activation outliers.
        group_size: How many weights of a row share a scale: a number, `"row"` or `"tensor"`.
            `"auto"` is 32 under 8 bits and `"row"` otherwise. For `int2` to `int7` it also
            stores scales and offsets in 6 bits each, unless `offset` is named.
        offset: Whether a float is added after scaling. `"auto"` adds one to integers under 8 bits.
            Unsigned formats always have one.
        svd_rank: Keep this many of the weight's strongest directions in bfloat16, and quantize
            only the rest. A smaller matrix keeps as many as it has.
        hadamard: Rotate runs of up to 256 inputs, which spreads outliers among weights and
            activations. With `True`, a width that is no multiple of 4 is left unrotated. `"auto"`
            is `False`, except in plain `int8` with no other option, where bitlathe chooses the
            rotation and the scales for each weight.
        codebook: Learn the levels of each matrix, for integers of up to 8 bits.
        static: Fix the activations' scale from the calibration batches. Larger inputs saturate.
    """

    weights: str = "int8"
    _: KW_ONLY
    matmul: str = "auto"
    group_size: int | Literal["auto", "row", "tensor"] = "auto"
    offset: bool | Literal["auto"] = "auto"
    svd_rank: int = 0
    hadamard: bool | Literal["auto"] = "auto"
    codebook: bool = False
    static: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", number_named(self.weights).name)
        for name in ("group_size", "svd_rank"):
            if isinstance(getattr(self, name), np.integer):
                object.__setattr__(self, name, int(getattr(self, name)))
        look_up("matmul route", self.matmul, {"auto": None, **ROUTES})
        self._check_types()
        self._check_combination()

    @property
    def _is_default(self) -> bool:
        return self == _DEFAULT

    @property
    def _has_usual_scaling(self) -> bool:
        """Whether it is of signed integers, and leaves their scales and offsets to bitlathe."""
        number = number_named(self.weights)
        is_signed = isinstance(number, Integer) and number.signed and not self.codebook
        return is_signed and self.group_size == self.offset == "auto"

    def _is_met_by(self, stored: "Scheme") -> bool:
        """Whether a weight made by `stored` is as asked.

        Only in plain int8 does "auto" differ from False, which is what version 1 stored for it.
        """
        if stored._is_default:
            return self._is_default
        ours, theirs = (replace(each, hadamard=each.hadamard is True) for each in (self, stored))
        return ours == theirs

    def _check_types(self) -> None:
        sized = type(self.group_size) is int and 0 < self.group_size <= LARGEST_GROUP
        if not sized and self.group_size not in ("auto", "row", "tensor"):
            raise ValueError(
                "group_size must be 'auto', 'row', 'tensor' or a whole number from 1 to "
                f"{LARGEST_GROUP}, not {self.group_size!r}"
            )
        for name in ("offset", "hadamard"):
            if not isinstance(value := getattr(self, name), bool) and value != "auto":
                raise ValueError(f"{name} must be True, False or 'auto', not {value!r}")
        if type(self.svd_rank) is not int or not 0 <= self.svd_rank <= LARGEST_RANK:
            raise ValueError(
                f"svd_rank must be a whole number from 0 to {LARGEST_RANK}, not {self.svd_rank!r}"
            )
        for name in ("codebook", "static"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")

    def _check_combination(self) -> None:
        number = number_named(self.weights)
        if self.offset is False and number.low >= 0:
            raise ValueError(f"{self.weights} needs an offset to hold negative weights")
        if self.codebook and not (isinstance(number, Integer) and number.bits <= 8):
            raise ValueError(
                f"a codebook is indexed by integers of up to 8 bits, which {self.weights} is not; "
                f"try uint{min(number.bits, 8)}"
            )
        if self.static and self.matmul != "auto" and not ROUTES[self.matmul].has_row_scale:
            routes = ", ".join(name for name, route in ROUTES.items() if route.has_row_scale)
            raise ValueError(
                f"static fixes one scale for the activations, which the route {self.matmul} "
                f"does not have; choose from auto, {routes}"
            )


_DEFAULT = Scheme()


def as_scheme(scheme: Scheme | str) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    if isinstance(scheme, str):
        return Scheme(scheme)
    raise TypeError(f"a scheme is a name such as 'int8' or a bitlathe.Scheme, not {scheme!r}")


def weight_format(
    scheme: Scheme, shape: tuple[int, ...] | None = None, use: Use = ROWS
) -> WeightFormat:
    """Settle the scheme's automatic choices. Rotation and rank depend on the weight's shape."""
    number = number_named(scheme.weights)
    narrow = number.bits < 8
    named_groups = {"auto": NARROW_GROUP if narrow else None, "row": None, "tensor": None}
    size = scheme.group_size
    group = size if isinstance(size, int) else named_groups[size]
    usual_offset = number.low >= 0 or (narrow and isinstance(number, Integer))
    format = WeightFormat(
        number,
        group,
        offset=usual_offset if scheme.offset == "auto" else scheme.offset,
        # bfloat16 has float32's range, and codes are chosen after the scale is rounded to it.
        scale_dtype=torch.bfloat16 if narrow and group is not None else torch.float32,
        codebook="matrix" if scheme.codebook else None,
        rotation=Rotation.fitting(shape[-1]) if scheme.hadamard is True and shape else None,
        rank=min([scheme.svd_rank, *(shape or ())[-2:]]),
        static=scheme.static,
    )
    if shape and scheme._is_default:
        return default_format(format, shape, use)
    if shape and narrow and scheme._has_usual_scaling:
        format = with_subscales(format, shape, use)
    return replace(format, bounded=use.is_dense_filter and format.may_be_bounded)
