"""Maximum and average pooling of channels-last images."""

from dataclasses import dataclass
from operator import add

import torch

from bitlathe.formats.names import dtype_name
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.types import F32, F64, I8, TYPE_OF
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.fused.evaluate import computed_type, larger

_RUN = 64  # pixels that are summed in F32; a longer running sum would drift
AXIS = ("size", "count", "taps", "stride", "padding", "step")
# The output is dense. `counts_padding` tells whether an average divides by padded taps too.
ARGUMENTS = Arguments(
    *("x", "out", "batch", "channels", "sample_step", "counts_padding"),
    *(f"{name}{axis}" for axis in ("_y", "_x") for name in AXIS),
)


@dataclass(frozen=True)
class Pooling:
    dtype: torch.dtype
    averages: bool
    is_adaptive: bool

    def __str__(self) -> str:
        return f"{'average' if self.averages else 'maximum'} of {dtype_name(self.dtype)}"

    def generate(self, v: Builder) -> None:
        slots = {name: ARGUMENTS.integer(v, name) for name in ARGUMENTS.names}
        x, out = (v.pointer(slots[name], TYPE_OF[self.dtype]) for name in ("x", "out"))
        fold, neutral = (add, 0.0) if self.averages else (larger, float("-inf"))
        type, channels = computed_type(self.dtype), slots["channels"]
        if type == I8:  # codes, which only a maximum takes
            fold, neutral = v.maximum, -128
        wide = F64 if self.averages else type
        lanes = 4 * v.lanes() if type.is_float else v.lanes(type)

        def window(axis: str, position: Value) -> tuple[Value, Value, Value]:
            """Its first input, where it stops, and how many taps an average counts."""
            size, count, taps, stride, padding, _ = (slots[f"{name}{axis}"] for name in AXIS)
            if self.is_adaptive:
                first, stop = position * size // count, ceil_div((position + 1) * size, count)
                return first, stop, stop - first
            start = position * stride - padding
            first, stop = v.maximum(start, 0), v.minimum(start + taps, size)
            padded = v.minimum(taps, size + padding - start)
            return first, stop, v.select(slots["counts_padding"].differs(0), padded, stop - first)

        with v.loop(*v.share(slots["batch"] * slots["count_y"])) as line:
            image = x + line // slots["count_y"] * slots["sample_step"]
            top, bottom, height = window("_y", line % slots["count_y"])
            with v.loop(slots["count_x"]) as position, v.loop(0, channels, lanes) as channel:
                left, right, width = window("_x", position)
                nothing, count = v.constant(neutral, type, lanes), channels - channel
                total = v.variable(nothing.to(wide))
                with v.loop(top, bottom) as row, v.loop(left, right, _RUN) as start:
                    part = v.variable(nothing)
                    with v.loop(start, v.minimum(start + _RUN, right)) as column:
                        pixel = image + (row * slots["step_y"] + column * slots["step_x"] + channel)
                        part.value = fold(part.value, pixel.load(lanes, count=count).to(type))
                    total.value = fold(total.value, part.value.to(wide))
                result = total.value.to(type)
                result = result / (height * width).to(F32) if self.averages else result
                place = out + ((line * slots["count_x"] + position) * channels + channel)
                place.store(result.to(out.type), count=count)
