"""The number formats that a weight's codes can have. A code is always an unsigned bit field."""

from dataclasses import dataclass

from bitlathe.formats.names import look_up


@dataclass(frozen=True)
class Integer:
    bits: int
    signed: bool

    @property
    def name(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}"

    @property
    def top_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def zero_code(self) -> int:
        """Signed codes are stored biased: byte dot products want one unsigned operand."""
        return 1 << (self.bits - 1) if self.signed else 0


NUMBERS = {
    number.name: number
    for number in (
        *(Integer(bits, signed=True) for bits in range(2, 9)),
        *(Integer(bits, signed=False) for bits in range(1, 9)),
    )
}


def number_named(name: object) -> Integer:
    return look_up("scheme", name, NUMBERS, listing="int2 to int8, uint1 to uint8")
