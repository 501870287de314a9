"""What both kinds of attention share."""

import torch

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.math.exponential import moderate_exp
from bitlathe.jit.types import F32, I32, TYPE_OF
from bitlathe.jit.values import Index, Pointer, Value

TENSORS = ("query", "key", "value", "mask", "out")
# `mask` may be null. Every row is contiguous.
ARGUMENTS = Arguments(
    *("batch", "heads", "queries", "keys", "causal", "scale_bits", "scratch", "partials"),
    *(f"{tensor}{part}" for tensor in TENSORS for part in ("", "_batch", "_head", "_row")),
)

HIDDEN = float("-inf")
_NEGLIGIBLE = -60.0  # smaller weights change nothing, and their subnormal products are slow


class Heads:
    """The operands. A head's number counts through the whole batch."""

    def __init__(
        self,
        v: Builder,
        dtype: torch.dtype,
        mask_dtype: torch.dtype,
        depth: int,
        value_depth: int,
        group: int,
    ) -> None:
        self.v, self.depth, self.value_depth, self.group = v, depth, value_depth, group
        self._types = dict.fromkeys(TENSORS, TYPE_OF[dtype]) | {"mask": TYPE_OF[mask_dtype]}
        self._slots = slots = {name: ARGUMENTS.integer(v, name) for name in ARGUMENTS.names}
        self.count = slots["batch"] * slots["heads"]
        self.queries, self.keys = slots["queries"], slots["keys"]
        self.is_causal, self.is_masked = slots["causal"].differs(0), slots["mask"].differs(0)
        self.scale = slots["scale_bits"].to(I32).view(F32)

    def matrix(self, name: str, number: Value) -> "Matrix":
        slots = self._slots
        sample, head = number // slots["heads"], number % slots["heads"]
        own = head // self.group if name in ("key", "value") else head
        offset = sample * slots[f"{name}_batch"] + own * slots[f"{name}_head"]
        start = self.v.pointer(slots[name], self._types[name]) + offset
        return Matrix(start, slots[f"{name}_row"])

    def across(self, name: str, number: Value, row: Value) -> "Matrix":
        """That row of this head and of the next ones in its group."""
        return Matrix(self.matrix(name, number).at(row), self._slots[f"{name}_head"])

    def visible(self, stop_query: Value) -> Value:
        """How many keys the queries before this one see."""
        return self.v.select(self.is_causal, self.v.minimum(stop_query, self.keys), self.keys)


class Matrix:
    def __init__(self, start: Pointer, pitch: Index) -> None:
        self.start, self.pitch = start, pitch

    def at(self, row: Index, column: Index = 0) -> Pointer:
        return self.start + row * self.pitch + column

    def from_(self, row: Index, column: Index = 0) -> "Matrix":
        return Matrix(self.at(row, column), self.pitch)


def weights_of(scores: Value, peak: Value) -> Value:
    """`e**(scores - peak)`, which is zero where the scores are hidden."""
    v = scores.builder
    exponents = scores - v.select(peak > HIDDEN, peak, 0.0)
    return v.select(exponents < _NEGLIGIBLE, 0.0, moderate_exp(exponents))


def inverse(total: Value) -> Value:
    """A query that sees no key gives zeros, as in torch."""
    return total.builder.select(total.equals(0.0), 0.0, 1.0 / total)
