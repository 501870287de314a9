"""Rows times a float32 matrix, as torch stores it.

A thread rearranges its share of the weights the first time that it meets them in a call, so nothing
outlives the call and an optimizer's step can never leave a stale copy.
"""

from dataclasses import dataclass

from bitlathe.jit.builder import Builder
from bitlathe.jit.shuffles import transposed
from bitlathe.jit.sizes import ceil_div, round_up
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.products import FLOATS
from bitlathe.kernels.cpu.recurrent.multiplier import Multiplier, Request, Size, Stripe
from bitlathe.kernels.cpu.sums import Sums

_STEP = 4  # columns that are transposed or multiplied at once
_LINE = 16  # floats


def _row_stride(columns: Size) -> Size:
    """An odd number of cache lines, so that rows fall in different sets."""
    return round_up(columns, _LINE) | _LINE


@dataclass(frozen=True)
class Dense(Multiplier):
    transposed: bool  # the matrix lies as `[columns, outputs]`

    def width(self, target: Target) -> int:
        return target.tiles[FLOATS.primitive].columns

    def room(self, target: Target, rows: Size, columns: Size, kept_outputs: Size) -> Size:
        panels = (kept_outputs + self.width(target)) * round_up(columns, _STEP)
        return (panels + rows * _row_stride(columns)) * F32.size

    def serve(self, v: Builder, request: Request) -> None:
        columns, stride = request.columns, _row_stride(request.columns)
        panel_floats = round_up(columns, _STEP) * self.width(v.target)
        kept_panels = request.keep * request.gates * (request.pitch // self.width(v.target))
        panels = v.pointer(request.room, F32)
        rows = panels + (kept_panels + 1) * panel_floats
        with self.sources(v, request) as (row, source), v.loop(0, columns, _LINE) as column:
            line = (source + column).load(_LINE, count=columns - column)
            (rows + (row * stride + column)).store(line)
        with self.stripes(v, request, may_turn=request.keep.equals(1)) as stripe:
            panel = panels + request.keep * stripe.slot * panel_floats
            with v.when((request.keep * request.turn).equals(0)):
                (_copy_panel if self.transposed else _transpose_panel)(v, stripe, panel)
                with v.loop(columns, round_up(columns, _STEP)) as column:
                    (panel + column * stripe.width).store(v.constant(0, F32, stripe.width))
            _multiply(v, stripe, rows, panel)


def _copy_panel(v: Builder, stripe: Stripe, panel: Pointer) -> None:
    """A panel is `[column][the stripe's outputs]`."""
    request = stripe.request
    weights, left = v.pointer(request.weights, F32) + stripe.first, request.outputs - stripe.first
    with v.loop(request.columns) as column:
        line = (weights + column * request.outputs).load(stripe.width, count=left)
        (panel + column * stripe.width).store(line)


def _transpose_panel(v: Builder, stripe: Stripe, panel: Pointer) -> None:
    """Past the last output it repeats that one, so loads stay in bounds."""
    request, lanes = stripe.request, v.lanes()
    weights, whole = v.pointer(request.weights, F32), request.columns & -_STEP

    def row(output: Value) -> Pointer:
        return weights + v.minimum(stripe.first + output, request.outputs - 1) * request.columns

    with v.loop(0, stripe.width, lanes) as first:
        rows = [row(first + lane) for lane in range(lanes)]
        with v.loop(0, whole, _STEP) as column:
            # The next rows follow these in memory, and are fetched at the pace of reading.
            for line in range(0, lanes * _STEP, _LINE):
                (rows[0] + ((request.columns + column) * lanes + line)).prefetch(level=2)
            pieces = [(each + column).load(_STEP) for each in rows]
            vectors = [v.join(pieces[start::_STEP]) for start in range(_STEP)]
            for step, vector in enumerate(transposed(vectors)):
                (panel + ((column + step) * stripe.width + first)).store(vector)
    with v.loop(whole, request.columns) as column, v.loop(stripe.width) as output:
        (panel + (column * stripe.width + output)).store((row(output) + column).load())


def _multiply(v: Builder, stripe: Stripe, rows: Pointer, panel: Pointer) -> None:
    """Tiles are as even as can be: a short one at the end would wait on its own few sums."""
    request, finish = stripe.request, stripe.finisher()
    tallest, lanes = v.target.tiles[FLOATS.primitive].rows, v.lanes()
    stride, vectors = _row_stride(request.columns), stripe.width // lanes
    tiles, done = ceil_div(request.rows, tallest), v.variable(v.index(0))
    with v.loop(tiles) as tile:
        top = done.value
        wanted = (request.rows - top) // (tiles - tile)
        for height in range(1, tallest + 1):
            with v.when(wanted.equals(height)):
                sums = Sums(v, FLOATS, height, vectors, lanes)
                with v.loop(0, request.columns, _STEP) as column:
                    block = panel + column * stripe.width

                    def weights(step: int, vector: int, block: Pointer = block) -> Value:
                        return (block + (step * stripe.width + vector * lanes)).load(lanes)

                    places = [rows + ((top + row) * stride + column) for row in range(height)]
                    sums.add(places, weights, range(_STEP))
                for row in range(height):
                    finish(top + row, v.join([sums[row, vector] for vector in range(vectors)]))
        done.value = top + wanted
