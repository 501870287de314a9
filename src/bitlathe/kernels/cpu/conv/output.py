"""From a tile's totals, through an epilogue, to their places in the output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bitlathe.jit.scratch import ALIGNMENT
from bitlathe.jit.shuffles import transposed
from bitlathe.jit.types import F32, Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.conv.frame import Box
from bitlathe.kernels.cpu.conv.plan import CHUNK

_AHEAD = 12  # pixels

Put = Callable[[Value, Value], None]  # takes a row of the box and its vector of totals
# Given a stripe, returns what turns a pixel's place and totals into values of the output's type.
Epilogue = Callable[["Stripe"], Callable[[Value, Value], Value]]


@dataclass(frozen=True)
class Stripe:
    """Output channels `first` to `first + count` of a box, in vectors of `width` lanes."""

    box: Box
    type: Type
    first: Value
    count: Value
    width: int
    surplus: Value | None = None  # by which each channel's totals exceed the true ones

    def per_channel(self, name: str, type: Type) -> Value:
        """This stripe's part of the vector at that address; zeros if the address is null."""
        frame, v = self.box.frame, self.box.frame.v
        values = v.variable(v.constant(0, type, self.width))
        with v.when(frame[name].differs(0)):
            start = frame.pointer(name, type) + self.first
            values.value = start.load(self.width, count=self.count)
        return values.value

    def per_pixel(self, image: Pointer, place: Value) -> Value:
        """This stripe's part of one pixel of an image that is laid out as the output is."""
        channels = self.box.frame.out_channels
        if channels.block is None:
            return (image + place + self.first).load(self.width, count=self.count)
        return channels.gather(image + place, self.first, self.first + self.count, self.width)

    def fetch_ahead(self, element: Pointer) -> None:
        """Given where this stripe starts in one pixel of a channels-last image, ask for a later
        pixel's part. Pixels are too far apart for the processor to guess."""
        (element + self.box.frame["out_step3"] * _AHEAD).prefetch()

    @contextmanager
    def writing(self, epilogue: Epilogue) -> Iterator[Put]:
        """The body must put every row of the box."""
        frame, finish = self.box.frame, epilogue(self)
        out = frame.pointer("out", self.type) + frame.out_channels.offset(self.first)
        store = self._spill if frame.out_channels.block == 1 else self._store

        def put(row: Value, totals: Value) -> None:
            place = (frame.memory("places") + row).load()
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
                (pixel + index * frame["out_plane"]).store(part)

    def _spill(self, pixel: Pointer, row: Value, values: Value) -> None:
        """Keep the row for later. Meanwhile the rows take turns to fetch the planes' lines."""
        frame = self.box.frame
        (frame.memory("spill", self.type) + row * self.width).store(values)
        line = ALIGNMENT // self.type.size
        for lane in range(0, self.width, line):
            (pixel + (lane + (row & line - 1)) * frame["out_plane"]).prefetch()

    def _transpose_spill(self, out: Pointer) -> None:
        frame, v, rows = self.box.frame, self.box.frame.v, self.box.rows
        places, plane = frame.memory("places"), frame["out_plane"]
        with v.loop(0, self.count, CHUNK) as channel, v.loop(0, rows, CHUNK) as start:
            first = v.maximum(v.minimum(start, rows - CHUNK), 0)  # the last chunk steps back
            stop, lanes = v.minimum(first + CHUNK, rows), v.minimum(self.count - channel, CHUNK)
            spill, planes = frame.memory("spill", self.type) + channel, out + channel * plane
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


def add_bias(stripe: Stripe) -> Callable[[Value, Value], Value]:
    """The epilogue of a layer."""
    bias = stripe.per_channel("bias", stripe.type).to(F32)
    if stripe.surplus is not None:
        bias -= stripe.surplus
    return lambda _, totals: (totals + bias).to(stripe.type)
