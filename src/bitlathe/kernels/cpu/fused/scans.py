"""Operators that take elements one after another: running sums, sorting and scattering.

Models use them on short rows, for positions and for choosing experts, so they are scalar. What
they save is the return to Python. All tensors are dense.
"""

from dataclasses import dataclass

import torch

from bitlathe.formats.names import dtype_name
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.types import F64, I64, TYPE_OF
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.fused.evaluate import computed_type, stored_type


@dataclass(frozen=True)
class RunningSum:
    dtype: torch.dtype

    arguments = Arguments("x", "out", "rows", "length")

    def __str__(self) -> str:
        return f"running sum of {dtype_name(self.dtype)}"

    def generate(self, v: Builder) -> None:
        x, out = (self.arguments.pointer(v, name, TYPE_OF[self.dtype]) for name in ("x", "out"))
        length, wide = (
            self.arguments.integer(v, "length"),
            F64 if self.dtype.is_floating_point else I64,
        )
        with v.loop(*v.share(self.arguments.integer(v, "rows"))) as row:
            total = v.variable(v.constant(0, wide))
            with v.loop(row * length, (row + 1) * length) as place:
                total.value += (x + place).load().to(wide)
                (out + place).store(total.value.to(out.type))


@dataclass(frozen=True)
class Ranking:
    """The places of each row's first `kept` elements in sorted order. Equal ones keep theirs.

    It is a merge sort whose runs are cut off at `kept`, so a few cost one pass and all `n log n`.
    As in torch, NaN is greater than any number.
    """

    dtype: torch.dtype
    descending: bool

    # `scratch` has two rows of I64 for each thread.
    arguments = Arguments("x", "out", "rows", "length", "kept", "scratch")

    def __str__(self) -> str:
        return (
            f"{'descending' if self.descending else 'ascending'} order of {dtype_name(self.dtype)}"
        )

    def generate(self, v: Builder) -> None:
        length, kept = (self.arguments.integer(v, name) for name in ("length", "kept"))
        own = self.arguments.pointer(v, "scratch", I64) + v.thread * 2 * length
        with v.loop(*v.share(self.arguments.integer(v, "rows"))) as row:
            x = self.arguments.pointer(v, "x", TYPE_OF[self.dtype]) + row * length
            with v.loop(length) as place:
                (own + place).store(place)
            side, width = v.variable(v.index(0)), v.variable(v.index(1))
            with v.repeat(lambda: width.value < length):
                runs, merged = own + side.value, own + (length - side.value)
                with v.loop(0, length, 2 * width.value) as first:
                    left = v.minimum(width.value, length - first)
                    right = v.minimum(width.value, length - first - left)
                    self._merge(x, runs + first, left, right, kept, merged + first)
                side.value, width.value = length - side.value, 2 * width.value
            (self.arguments.pointer(v, "out", I64) + row * kept).copy_from(own + side.value, kept)

    def _merge(
        self, x: Pointer, runs: Pointer, left: Value, right: Value, kept: Value, out: Pointer
    ) -> None:
        v = x.builder
        a, b = v.variable(v.index(0)), v.variable(left)
        with v.loop(v.minimum(left + right, kept)) as place:
            takes_b = v.variable(a.value >= left)
            with v.when((a.value < left) & (b.value < left + right)):
                keys = [
                    (x + (runs + n.value).load()).load().to(computed_type(self.dtype))
                    for n in (a, b)
                ]
                low, high = keys if self.descending else keys[::-1]
                takes_b.value = (low < high) | (high.differs(high) & low.equals(low))
            (out + place).store((runs + v.select(takes_b.value, b.value, a.value)).load())
            a.value, b.value = a.value + (~takes_b.value).to(I64), b.value + takes_b.value.to(I64)


@dataclass(frozen=True)
class Scatter:
    """Writes or adds `count` runs of `length` values, each at its offset in `out`.

    One thread takes them in order, since two may meet.
    """

    dtype: torch.dtype
    accumulates: bool

    arguments = Arguments("out", "offsets", "values", "count", "length")

    def __str__(self) -> str:
        return f"scatter{' and add' * self.accumulates} of {dtype_name(self.dtype)}"

    def generate(self, v: Builder) -> None:
        type, wide = stored_type(self.dtype), computed_type(self.dtype)
        out, values = (self.arguments.pointer(v, name, type) for name in ("out", "values"))
        offsets, length = (
            self.arguments.pointer(v, "offsets", I64),
            self.arguments.integer(v, "length"),
        )
        whole = length & -v.lanes()
        with v.when(v.thread.equals(0)), v.loop(self.arguments.integer(v, "count")) as run:
            source, target = values + run * length, out + (offsets + run).load()
            for start, stop, lanes in ((v.index(0), whole, v.lanes()), (whole, length, 1)):
                with v.loop(start, stop, lanes) as place:
                    new = (source + place).load(lanes)
                    if self.accumulates:
                        new = (new.to(wide) + (target + place).load(lanes).to(wide)).to(type)
                    (target + place).store(new)
