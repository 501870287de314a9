"""BLAS: square products beside torch's, and level 1 in halves from memory."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from bitlathe import blas
from bitlathe.bench.results import GIGABYTES_PER_SECOND, Result, Unit, against_first
from bitlathe.bench.suites import Options
from bitlathe.bench.timing import Work, median_seconds
from bitlathe.formats.names import dtype_name

SIZES = (256, 512, 1024, 2048)
LARGEST_TORCH_HALF = 256  # where the processor has no half products, larger ones take seconds
HALVES = (torch.float16, torch.bfloat16)
VECTOR_BYTES = 128 << 20  # each; several times the last-level cache of a desktop
GIGAOPS_PER_SECOND = Unit("Gop/s", 1e9, more_is_better=True)


def _torch_rot(x: Tensor, y: Tensor) -> None:
    old = x.clone()
    x.mul_(0.6).add_(y, alpha=0.8)
    y.mul_(0.6).add_(old, alpha=-0.8)


Routine = Callable[[Tensor, Tensor], object]

# How many vectors' worth of bytes it moves; an f32 operator with just that traffic; torch; ours.
LEVEL_1: dict[str, tuple[int, Routine, Routine, Routine]] = {
    "axpy": (
        3,
        lambda x, y: y.add_(x, alpha=0),
        lambda x, y: y.add_(x, alpha=0.01),
        partial(blas.axpy, -0.01),
    ),
    "dot": (2, torch.dot, torch.dot, blas.dot),
    "nrm2": (1, lambda x, _: x.sum(), lambda x, _: x.norm(), lambda x, _: blas.nrm2(x)),
    "scal": (2, lambda x, _: x.neg_(), lambda x, _: x.mul_(-1), lambda x, _: blas.scal(-1, x)),
    "rot": (4, lambda x, y: (x.neg_(), y.neg_()), _torch_rot, partial(blas.rot, c=0.6, s=0.8)),
}


def run(options: Options) -> Iterator[Result]:
    for size in SIZES:
        yield _gemm(size, 2 * options.patience)
    yield from _level_1(1.5 * options.patience)


def _gemm(size: int, seconds: float) -> Result:
    a, b = torch.randn(2, size, size)
    works: dict[str, Work] = {"torch f32": partial(torch.mm, a, b, out=torch.empty_like(a))}
    slow: dict[str, Work] = {}
    for dtype in (*HALVES, torch.int8):
        left, right = ((x * 30).to(dtype) for x in (a, b))
        out = blas.gemm(left, right)
        works[f"bitlathe {dtype_name(dtype)}"] = partial(blas.gemm, left, right, out)
        if dtype in HALVES and size <= LARGEST_TORCH_HALF:
            slow[f"torch {dtype_name(dtype)}"] = partial(torch.mm, left, right, out=out)
    # Apart, since the other threads fall asleep during those, and whoever is next must wake them.
    times = median_seconds(works, seconds) | median_seconds(slow, 0)
    rates = {name: 2 * size**3 / time for name, time in times.items()}
    return against_first(f"gemm, {size} x {size} x {size}", GIGAOPS_PER_SECOND, rates)


def _level_1(seconds: float) -> Iterator[Result]:
    plain = torch.rand(2, VECTOR_BYTES // 4)
    halves = {dtype_name(dtype): plain.to(dtype).repeat(1, 2) for dtype in HALVES}
    for routine, (vectors, stream, theirs, ours) in LEVEL_1.items():
        works: dict[str, Work] = {"memory (torch f32)": partial(stream, *plain)}
        for name, pair in halves.items():
            works[f"torch {name}"] = partial(theirs, *pair)
            works[f"bitlathe {name}"] = partial(ours, *pair)
        times = median_seconds(works, seconds)
        yield against_first(
            f"{routine}, vectors of {VECTOR_BYTES >> 20} MiB",
            GIGABYTES_PER_SECOND,
            {name: vectors * VECTOR_BYTES / time for name, time in times.items()},
        )
