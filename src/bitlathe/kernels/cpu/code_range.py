"""The 255 levels that a calibrated range leaves to an image, which is then one byte an element."""

from dataclasses import dataclass

from bitlathe.formats.routes import BYTE_LIMIT, SMALLEST_ABSMAX
from bitlathe.jit.math.pieces import ROUNDER
from bitlathe.jit.types import F32, I8, I16, I32
from bitlathe.jit.values import Value

_LIMIT = float(BYTE_LIMIT)


@dataclass(frozen=True)
class CodeRange:
    """A value is `scale` times a whole number of *steps*, and its code is those plus `zero`.

    Methods take codes or floats. Floats saturate, and NaN becomes the lowest level.
    """

    scale: Value
    inverse: Value
    zero: Value  # a whole number in F32

    @classmethod
    def of(cls, low: Value, high: Value) -> "CodeRange":
        """Zero lies between the two, and is one of the levels."""
        v = low.builder
        reach = v.maximum(high * 0.5 - low * 0.5, SMALLEST_ABSMAX)
        inverse = _LIMIT / reach
        return cls(reach / _LIMIT, inverse, v.nearest_integer(-low * inverse).to(F32) - _LIMIT)

    @property
    def zero_code(self) -> Value:
        return self.zero.to(I32).to(I8)

    def nearest(self, steps: Value, *, rectified: bool = False) -> Value:
        """The code for a fractional number of steps, or for none in place of a negative one."""
        return self._rounded(steps, rectified).view(I32).to(I8)

    def codes(self, x: Value) -> Value:
        return x if x.type == I8 else self.nearest(x.to(F32) * self.inverse)

    def steps(self, x: Value) -> Value:
        """In I16."""
        return self.codes(x).to(I16) - self.zero_code.to(I16)

    def values(self, x: Value) -> Value:
        """The levels in F32. Here a float that is not finite becomes NaN."""
        if x.type == I8:
            return (x.to(F32) - self.zero) * self.scale
        x = x.to(F32)
        steps = self._rounded(x * self.inverse, False) - (self.zero + ROUNDER[F32])
        return steps * self.scale + (x - x)

    def _rounded(self, steps: Value, rectified: bool) -> Value:
        """A float whose lowest bits are the code."""
        v, least = steps.builder, 0.0 if rectified else -_LIMIT - self.zero
        within = v.minimum(v.maximum(steps, least), _LIMIT - self.zero)
        return within + (self.zero + ROUNDER[F32])
