"""What the builder needs to know about an instruction set."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from bitlathe.jit.values import Value

Primitive = Callable[..., Value]  # takes the builder, then the operands


class Tile(NamedTuple):
    """A register tile: `rows` broadcast operands against `columns` lanes of loaded ones."""

    rows: int
    columns: int


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    architecture: str  # as in an LLVM triple
    # LLVM's name for a processor with no feature beyond `features`; it also steers scheduling.
    cpu: str
    features: frozenset[str]  # all that it needs beyond the architecture's baseline
    vector_bits: int
    registers: int
    # A tile for each multiplying primitive that is fast here.
    tiles: Mapping[str, Tile]
    primitives: Mapping[str, Primitive]  # the portable ones, with this target's own laid over

    def primitive(self, name: str) -> Primitive:
        return self.primitives[name]

    def includes(self, other: "Target") -> bool:
        same_family = other.architecture == self.architecture or not other.features
        return same_family and other.features <= self.features

    def __repr__(self) -> str:
        return self.name
