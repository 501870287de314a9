"""From a tile's totals, through an epilogue, to their places in the output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from bitlathe.jit.scratch import ALIGNMENT
from bitlathe.jit.shuffles import transposed
from bitlathe.jit.types import Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.conv.frame import Box
from bitlathe.kernels.cpu.conv.tiling import CHUNK
from bitlathe.kernels.cpu.fused.affine import Affine, Folding
from bitlathe.kernels.cpu.fused.evaluate import Row, computed_type, evaluate, stored_type
from bitlathe.kernels.cpu.matmul import Put
from bitlathe.kernels.expressions import Expression, Operand, Totals, load

_AHEAD = 12  # pixels


@dataclass(frozen=True)
class ConvEpilogue:
    """An expression of the totals, and of operands whose addresses are in the block's table."""

    value: Expression = field(default_factory=lambda: load(Totals()))
    # The operands that lie as the output does. All pixels share the others.
    images: frozenset[Operand] = frozenset()

    def for_stripe(self, stripe: "Stripe") -> Callable[[Value, Value], Value]:
        """What turns a pixel's place and totals into values of the output's type."""
        frame, value = stripe.box.frame, self.value.before_storing
        v, table = frame.v, frame.table(frame.addresses.operands)
        rows = {x: Row(x, (table + (x.number - 1)).load(), v.index(1)) for x in value.operands_read}
        span = stripe.first, stripe.width, stripe.count
        shared = {load(x): row.read(*span) for x, row in rows.items() if x not in self.images}

        def finished(place: Value, totals: Value) -> Value:
            def read(image: Operand) -> Value:
                return stripe.per_pixel(rows[image].advanced(place))

            if not totals.type.is_float:  # exact sums, whose roundings must not be reordered
                result = evaluate(v, value, {**shared, load(Totals(torch.int32)): totals}, read)
            else:
                sums = Affine.of(totals)
                if stripe.compensation is not None:
                    sums += Affine(-stripe.compensation)
                if stripe.scale is not None:
                    sums *= stripe.scale
                result = Folding(v, dict(shared), {load(Totals()): sums}, read).value(value)
            return v.broadcast(result, stripe.width).to(stripe.type)

        return finished


UNCHANGED = ConvEpilogue()


@dataclass(frozen=True)
class Stripe:
    """Output channels `first` to `first + count` of a box, in vectors of `width` lanes."""

    box: Box
    type: Type
    first: Value
    count: Value
    width: int
    compensation: Value | None = None  # for a zero point: what each channel's totals have too much
    scale: Value | None = None  # what they are then still to be multiplied by

    def per_pixel(self, pixel: Row) -> Value:
        """This stripe's part of one pixel of an image that is laid out as the output is."""
        frame, dtype = self.box.frame, pixel.operand.dtype
        start, channels = frame.v.pointer(pixel.address, stored_type(dtype)), frame.out_channels
        if channels.block is None:
            self.fetch_ahead(start + self.first)
            return pixel.read(self.first, self.width, self.count)
        values = channels.gather(start, self.first, self.first + self.count, self.width)
        return values.to(computed_type(dtype))

    def fetch_ahead(self, element: Pointer) -> None:
        """Given where this stripe starts in one pixel of a channels-last image, ask for a later
        pixel's part. Pixels are too far apart for the processor to guess."""
        (element + self.box.frame.axes[-1].out_step * _AHEAD).prefetch()

    @contextmanager
    def writing(self, epilogue: ConvEpilogue) -> Iterator[Put]:
        """The body must put every row of the box."""
        frame, finish = self.box.frame, epilogue.for_stripe(self)
        out = frame.v.pointer(frame.addresses.out, self.type)
        out += frame.out_channels.offset(self.first)
        store = self._spill if frame.out_channels.block == 1 else self._store

        def put(row: Value, totals: Value) -> None:
            place = (frame.places + row).load()
            store(out + place, row, finish(place, totals))

        yield put
        if frame.out_channels.block == 1:
            self._transpose_spill(out)

    def _store(self, pixel: Pointer, row: Value, values: Value) -> None:
        frame, block = self.box.frame, self.box.frame.out_channels.block
        if block is None:
            self.fetch_ahead(pixel)
            pixel.store(values, count=self.count)
            return
        for index, part in enumerate(values.split(block)):
            with frame.v.when(self.count > index * block):
                (pixel + index * frame.common.out_plane).store(part)

    def _spill(self, pixel: Pointer, row: Value, values: Value) -> None:
        """Keep the row for later. Meanwhile the rows take turns to fetch the planes' lines."""
        frame = self.box.frame
        (frame.memory(frame.common.spill, self.type) + row * self.width).store(values)
        line = ALIGNMENT // self.type.size
        for lane in range(0, self.width, line):
            (pixel + (lane + (row & line - 1)) * frame.common.out_plane).prefetch()

    def _transpose_spill(self, out: Pointer) -> None:
        frame, v, rows = self.box.frame, self.box.frame.v, self.box.rows
        places, plane = frame.places, frame.common.out_plane
        with v.loop(0, self.count, CHUNK) as channel, v.loop(0, rows, CHUNK) as start:
            first = v.maximum(v.minimum(start, rows - CHUNK), 0)  # the last chunk steps back
            stop, lanes = v.minimum(first + CHUNK, rows), v.minimum(self.count - channel, CHUNK)
            spill = frame.memory(frame.common.spill, self.type) + channel
            planes = out + channel * plane
            place = (places + first).load()
            together = (rows >= CHUNK) & ((places + (stop - 1)).load() - place).equals(CHUNK - 1)
            with v.when(together):
                tile = [(spill + (first + row) * self.width).load(CHUNK) for row in range(CHUNK)]
                for lane, values in enumerate(transposed(tile)):
                    with v.when(lanes > lane):
                        (planes + lane * plane + place).store(values)
            with v.when(~together), v.loop(start, stop) as row:
                pixel, kept = planes + (places + row).load(), spill + row * self.width
                for lane in range(CHUNK):
                    with v.when(lanes > lane):
                        (pixel + lane * plane).store((kept + lane).load())
