"""From codes to F32 and back, bit for bit as the reference does it."""

from bitlathe.formats.qtypes import CodeType
from bitlathe.jit.math.pieces import ROUNDER, bits, with_sign
from bitlathe.jit.math.rounding import JUST_UNDER_HALF
from bitlathe.jit.types import F32, I32, TYPE_OF
from bitlathe.jit.values import Value


def decode(codes: Value, scale: Value, zero_point: Value) -> Value:
    """Unpacked codes, with an F32 scale and an I32 zero point. Signed codes have none."""
    steps = codes.to(I32) if codes.type.is_signed else codes.to(I32) - zero_point
    return steps.to(F32) * scale


def encode(values: Value, type: CodeType, scale: Value, zero_point: Value) -> Value:
    """Unpacked codes for F32 values: a true division, then `round_to_codes`."""
    return round_to_codes(values / scale, type, zero_point)


def round_to_codes(steps: Value, type: CodeType, zero_point: Value | None = None) -> Value:
    """Round ties away from zero, add the I32 zero point and clamp. NaN gives the lowest code."""
    v = steps.builder
    offset = v.constant(0, I32) if zero_point is None or type.lowest else zero_point
    steps = v.maximum(steps, (type.lowest - offset).to(F32))
    if type.bits != 8:  # narrowing to a byte clamps for free
        steps = v.minimum(steps, (type.highest - offset).to(F32))
    if type.bits == 32:
        return (steps + with_sign(JUST_UNDER_HALF, steps)).to(I32)
    # A tie this small has a clear last bit. Setting it moves ties away from zero, and moves nothing
    # else onto or across one, so the addition's rounding to nearest is the rounding that we want.
    # Steps too large for that, up to infinity, still leave a large positive integer.
    rounder = v.constant(ROUNDER[F32], F32)
    codes = bits((bits(steps) | 1).view(F32) + rounder) - (bits(rounder) - offset)
    return v.primitive(f"saturate_to_{TYPE_OF[type.dtype]}", codes)
