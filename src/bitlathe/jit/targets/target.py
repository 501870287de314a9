"""What the builder needs to know about an instruction set."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bitlathe.jit.builder import Builder
from bitlathe.jit.targets.matrix_unit import MatrixUnit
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
    # All that it needs beyond the architecture's baseline, by LLVM's names. Code is compiled for
    # a generic processor with just these, so no higher instruction can slip in.
    features: frozenset[str]
    vector_bits: int
    tiles: Mapping[str, Tile]  # one for each multiplying primitive that is fast here
    primitives: Mapping[str, Primitive]  # the portable ones, with this target's own laid over
    matrix_unit: Callable[[Builder], MatrixUnit] | None = None
    has_masks: bool = False  # whether loads and stores can skip lanes, of any width
    tuning: tuple[str, ...] = ()  # LLVM features that only steer its choice of instructions
    opt_in: bool = False  # used only where a limit names it
    permit: Callable[[], str | None] = lambda: None  # asks the operating system; why it refused

    def extended(
        self,
        name: str,
        features: Iterable[str],
        primitives: Mapping[str, Primitive] | None = None,
        **changes: Any,
    ) -> "Target":
        """The next rung: this one with more features, and these primitives in place of its own."""
        return replace(
            self,
            name=name,
            features=self.features.union(features),
            primitives={**self.primitives, **(primitives or {})},
            **changes,
        )

    def includes(self, other: "Target") -> bool:
        """Features are named apart on each architecture, so these alone decide."""
        return other.features <= self.features

    def __repr__(self) -> str:
        return self.name
