"""The argument block of both kernels, and finding rows, runs and pages through it."""

from dataclasses import dataclass

from bitlathe.formats.pages import PAGE, RUN, RUN_FIELDS, SCALE_BYTES, SEGMENT, HeadLayout
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.types import F32, I32, I64, TYPE_OF, U8, Type
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.fetching import fetch_ahead

TENSORS = ("query", "key", "value", "mask", "out")
ARGUMENTS = Arguments(
    *("batch", "tokens", "key_heads"),  # `tokens` counts those of one sample
    *("runs", "run_count", "shelf", "offset"),  # of a cache
    *("pages", "keys"),  # without one: each sample has this many keys, in pages side by side
    # Null, or for each sample: its first row, its number of rows, and its first position in the
    # mask. All other tensors then have only those rows, one sample after another.
    "spans",
    *("scale", "softcap", "causal", "window", "sinks", "scratch"),
    *(f"{tensor}{part}" for tensor in TENSORS for part in ("", "_batch", "_head", "_row")),
)


@dataclass(frozen=True)
class HeadPage:
    """One head's part of a page."""

    start: Pointer
    layout: HeadLayout

    @property
    def key_scales(self) -> Pointer:
        return self.start.view(F32)

    @property
    def keys(self) -> Pointer:
        return (self.start + SCALE_BYTES).view(TYPE_OF[self.layout.format.dtype])

    @property
    def value_scales(self) -> Pointer:
        return (self.start + self.layout.key_bytes).view(F32)

    @property
    def values(self) -> Pointer:
        start = self.start + (self.layout.key_bytes + SCALE_BYTES)
        return start.view(TYPE_OF[self.layout.format.dtype])


class Operands:
    """A piece of work is a run of at most `RUN` tokens and one key head."""

    def __init__(self, v: Builder, layout: HeadLayout, is_cached: bool) -> None:
        self.v, self.layout, self.is_cached = v, layout, is_cached
        self._slots = {name: ARGUMENTS.integer(v, name) for name in ARGUMENTS.names}
        self.key_heads, self.tokens = self["key_heads"], self["batch"] * self["tokens"]
        self.runs = (
            self["run_count"] if is_cached else self["batch"] * ceil_div(self["tokens"], RUN)
        )

    def __getitem__(self, name: str) -> Value:
        return self._slots[name]

    def real(self, name: str) -> Value:
        return self[name].to(I32).view(F32)

    def longest(self) -> Value:
        """The most keys of any run."""
        if not self.is_cached:
            return self["keys"]
        most = self.v.variable(self.v.index(0))
        with self.v.loop(self.runs) as number:
            most.value = self.v.maximum(most.value, Piece(self, number, self.v.index(0)).keys)
        return most.value


class Piece:
    def __init__(self, operands: Operands, run: Value, head: Value) -> None:
        self.v, self.operands, self.head = operands.v, operands, head
        if operands.is_cached:
            row = self.v.pointer(operands["runs"], I64) + run * len(RUN_FIELDS)
            fields = ((row + index).load() for index in range(len(RUN_FIELDS)))
            self.first, self.count, self.position, self.keys, self._table, self._shelves = fields
        else:
            tokens = operands["tokens"]
            self._sample = run // ceil_div(tokens, RUN)
            self.position = run % ceil_div(tokens, RUN) * RUN
            self.first = self._sample * tokens + self.position
            self._is_ragged = operands["spans"].differs(0)
            span = [self.v.variable(self.v.index(n)) for n in (0, tokens, 0)]
            with self.v.when(self._is_ragged):
                for index, field in enumerate(span):
                    entry = self.v.pointer(operands["spans"], I64) + (3 * self._sample + index)
                    field.value = entry.load()
            self._first_row, length, self._lead = (field.value for field in span)
            self.count = self.v.maximum(self.v.minimum(length - self.position, RUN), 0)
            own_keys = self.v.select(self.count > 0, length, 0)
            self.keys = self.v.select(self._is_ragged, own_keys, operands["keys"])

    def row(self, name: str, type: Type, token: Value, head: Index) -> Pointer:
        """That tensor's row for the run's token of this number."""
        operands, number = self.operands, self.first + token
        # A run in a cache may span samples, as the beams that read one encoder's output do.
        sample = number // operands["tokens"] if operands.is_cached else self._sample
        offset, stride = sample * operands[f"{name}_batch"], operands[f"{name}_row"]
        if not operands.is_cached and name == "mask":
            offset += self._lead * (stride + 1)
        elif not operands.is_cached:
            offset = self.v.select(self._is_ragged, self._first_row * stride, offset)
        offset += head * operands[f"{name}_head"] + (number - sample * operands["tokens"]) * stride
        return self.v.pointer(operands[name], type) + offset

    def fetch_next_head(self, name: str, row: Pointer, depth: int, heads: int = 1) -> None:
        """A head's rows lie too far apart for the processor to foresee them."""
        fetch_ahead(row, depth, self.operands[f"{name}_head"] * (heads * row.type.size))

    def page(self, position: Value) -> HeadPage:
        """The page that holds this position."""
        v, operands, layout = self.v, self.operands, self.operands.layout
        number = position >> (PAGE.bit_length() - 1)
        if operands.is_cached:
            entry = v.pointer(self._table, I64) + (number * self._shelves + operands["shelf"])
            start = entry.load() + operands["offset"] + self.head * layout.bytes
        else:
            head = self._sample * operands.key_heads + self.head
            pages = ceil_div(operands["keys"], PAGE)
            start = operands["pages"] + (head * pages + number) * layout.bytes
        return HeadPage(v.pointer(start, U8), layout)

    def next_page(self, position: Value) -> HeadPage:
        """What the next piece of a decoding step reads in place of this position's page.

        That is the next head's part, or after the last head the first's in the next segment.
        """
        v, layout = self.v, self.operands.layout
        is_last = (self.head + 1).equals(self.operands.key_heads)
        page = self.page(v.select(is_last, v.minimum(position + SEGMENT, self.keys - 1), position))
        return HeadPage(page.start + v.select(is_last, -self.head, 1) * layout.bytes, layout)
