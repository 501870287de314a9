"""Routes: how activations are rounded before they meet the weights."""

from dataclasses import dataclass

from bitlathe.formats.catalog import FLOAT8_E4M3, FLOAT16
from bitlathe.formats.numbers import Float
from bitlathe.formats.rotation import USUAL_RUN

BYTE_LIMIT = 127


@dataclass(frozen=True)
class Route:
    name: str
    limit: int | None  # activations become integers within +-limit; None keeps them in float
    group: int | None = None  # inputs that share a scale; None for the whole row
    floats: Float | None = None  # activations become these floats
    has_zero_point: bool = False  # the integers span a calibrated range, not +-its absmax
    in_bfloat16: bool = False  # activations and weights are both rounded to it, with no scale

    @property
    def largest(self) -> float | None:
        """What the absmax of the activations is scaled to. None leaves them untouched."""
        return self.limit if self.floats is None else self.floats.high

    @property
    def has_row_scale(self) -> bool:
        """Only such a scale can be fixed by calibration."""
        return self.largest is not None and self.group is None


ROUTES = {
    route.name: route
    for route in (
        Route("int8", limit=BYTE_LIMIT),
        Route("int8_grouped", limit=BYTE_LIMIT, group=32),
        Route("int16", limit=32767),
        Route("fp8", limit=None, floats=FLOAT8_E4M3),
        Route("fp16", limit=None, floats=FLOAT16),
        Route("bf16", limit=None, in_bfloat16=True),
        Route("dequantize", limit=None),
    )
}
# What `auto` means for the rotated weights of plain `int8`. Rotation evens out a run, and a scale
# of its own keeps a massive activation from costing the other runs their precision.
BYTES_BY_RUN = Route(f"int8 in runs of {USUAL_RUN}", limit=BYTE_LIMIT, group=USUAL_RUN)
INT16_BY_RUN = Route(f"int16 in runs of {USUAL_RUN}", limit=32767, group=USUAL_RUN)
# What `auto` means for a static convolution. After a ReLU it has twice the levels of `int8`.
STATIC_BYTES = Route("int8 with a zero point", limit=BYTE_LIMIT, has_zero_point=True)

# Activations are scaled as if their absmax were at least this, so that its inverse stays finite.
SMALLEST_ABSMAX = 2.0**-110
