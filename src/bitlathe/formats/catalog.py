"""Every number format by name. A new one is a row here: kernels and layers follow from it."""

from bitlathe.formats.names import look_up
from bitlathe.formats.numbers import Float, Integer, Number, Table

WIDEST = 16

FLOAT8_E4M3 = Float("float8_e4m3fn", 8, exponent=4, fraction=3, bias=7, reserved="top code")
FLOAT16 = Float("float16", 16, exponent=5, fraction=10, bias=15, reserved="top exponent")
BFLOAT16 = Float("bfloat16", 16, exponent=8, fraction=7, bias=127, reserved="top exponent")

# The quantiles of a normal distribution that QLoRA defines (Dettmers et al., 2023).
_NORMAL_FLOATS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
# The levels of GGUF's IQ4_NL and IQ4_XS. They are integers, so byte products take them exactly.
_UNEVEN_BYTES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _minifloat(bits: int, exponent: int, *, signed: bool) -> Float:
    """Every code is finite."""
    fraction = bits - exponent - signed
    name = f"float{bits}_e{exponent}m{fraction}fn{'' if signed else 'u'}"
    name += "_sdnq" if name == FLOAT8_E4M3.name else ""  # the standard one has a NaN
    return Float(name, bits, exponent, fraction, bias=(1 << exponent - 1) - 1)


_ROWS: tuple[Number, ...] = (
    *(Integer.of(bits, signed=True) for bits in range(2, WIDEST + 1)),
    *(Integer.of(bits, signed=False) for bits in range(1, WIDEST + 1)),
    FLOAT8_E4M3,
    Float("float8_e5m2", 8, exponent=5, fraction=2, bias=15, reserved="top exponent"),
    Float("float8_e4m3fnuz", 8, exponent=4, fraction=3, bias=8, reserved="minus zero"),
    Float("float8_e5m2fnuz", 8, exponent=5, fraction=2, bias=16, reserved="minus zero"),
    FLOAT16,
    BFLOAT16,
    Table("nf4", 4, _NORMAL_FLOATS),
    Table("iq4_nl", 4, _UNEVEN_BYTES),
    *(
        _minifloat(bits, exponent, signed=signed)
        for signed in (True, False)
        for exponent in range(1, 6)
        for bits in range(exponent + signed, WIDEST + 1)
    ),
)
NUMBERS = {number.name: number for number in _ROWS}

_USUAL_EXPONENT = dict(enumerate((1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 5, 5, 5, 5, 5), start=1))
ALIASES = {
    **{f"fp{b}": _minifloat(b, e, signed=b > 1).name for b, e in _USUAL_EXPONENT.items()},
    **{f"ufp{b}": _minifloat(b, e, signed=False).name for b, e in _USUAL_EXPONENT.items()},
    "fp8": FLOAT8_E4M3.name,
    "fp16": FLOAT16.name,
    "bf16": BFLOAT16.name,
    "int1": "uint1",
    "bool": "uint1",
}

_NAMED = {**NUMBERS, **{alias: NUMBERS[name] for alias, name in ALIASES.items()}}
_LISTING = (
    "int2 to int16, uint1 to uint16, nf4, iq4_nl, fp2 to fp16, ufp1 to ufp16, bf16, "
    "or a float by its full name, such as float8_e5m2 or float6_e2m3fn"
)


def number_named(name: object) -> Number:
    return look_up("scheme", name, _NAMED, listing=_LISTING)
