"""The mean and variance of each group of channels in channels-last images, for group norm.

Lanes are channels. Threads first sum runs of pixels, and then add up the runs of each group. Sums
are in F64, so `E[x^2] - E[x]^2` loses nothing that a float32 could hold, and one pass is enough.
"""

from dataclasses import dataclass

import torch

from bitlathe.formats.names import dtype_name
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.types import F32, F64, TYPE_OF

RUN = 128  # pixels; fixed, so that the result does not depend on the number of threads


@dataclass(frozen=True)
class Moments:
    dtype: torch.dtype

    # `x` is dense. `sums` is F64 `[batch, runs, 2, channels]`; the results are `[batch, groups]`.
    arguments = Arguments("x", "batch", "pixels", "channels", "groups", "sums", "mean", "variance")

    def __str__(self) -> str:
        return f"mean and variance of {dtype_name(self.dtype)}"

    def generate(self, v: Builder) -> None:
        batch, pixels, channels, groups = (
            self.arguments.integer(v, name) for name in ("batch", "pixels", "channels", "groups")
        )
        x, sums = (
            self.arguments.pointer(v, "x", TYPE_OF[self.dtype]),
            self.arguments.pointer(v, "sums", F64),
        )
        runs, lanes, width = ceil_div(pixels, RUN), 2 * v.lanes(), channels // groups

        with v.loop(*v.share(batch * runs)) as run, v.loop(0, channels, lanes) as channel:
            image, first = x + (run // runs * pixels * channels + channel), run % runs * RUN
            total, squares = (v.variable(v.constant(0, F64, lanes)) for _ in range(2))
            with v.loop(first, v.minimum(first + RUN, pixels)) as pixel:
                values = (image + pixel * channels).load(lanes, count=channels - channel).to(F64)
                total.value += values
                squares.value = v.multiply_add(values, values, squares.value)
            for row, each in enumerate((total, squares)):
                place = sums + ((2 * run + row) * channels + channel)
                place.store(each.value, count=channels - channel)
        v.barrier()
        with v.loop(*v.share(batch * groups)) as group:
            start = sums + (group // groups * runs * 2 * channels + group % groups * width)
            total, squares = (v.variable(v.constant(0, F64)) for _ in range(2))
            with v.loop(runs) as run, v.loop(width) as channel:
                total.value += (start + (2 * run * channels + channel)).load()
                squares.value += (start + ((2 * run + 1) * channels + channel)).load()
            mean, square = (each.value / (pixels * width).to(F64) for each in (total, squares))
            results = {"mean": mean, "variance": v.maximum(0.0, square - mean * mean)}
            for name, result in results.items():
                (self.arguments.pointer(v, name, F32) + group).store(result.to(F32))
