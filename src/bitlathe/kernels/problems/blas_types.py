"""The type combinations that each BLAS routine accepts. Dispatch, refusals and docs all read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from bitlathe.dispatch import UnsupportedError
from bitlathe.formats.names import dtype_name

Row = tuple[torch.dtype, ...]
# What a caller put in a slot: a type, the class of a Python number, or None to leave it open.
Given = torch.dtype | type | None

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
c64, c128, i8, i32 = torch.complex64, torch.complex128, torch.int8, torch.int32
HALVES, COMPLEX = (f16, bf16), (c64, c128)
REAL = (*HALVES, f32, f64)
UNIFORM = (*REAL, *COMPLEX)

_NEAREST_SHOWN = 4


@dataclass(frozen=True)
class Signature:
    """The first row that fits a call serves it, so the order of the rows sets the defaults."""

    slots: tuple[str, ...]
    rows: tuple[Row, ...]

    def describe(self, types: Sequence[Given]) -> str:
        return ", ".join(
            f"{slot} {f'Python {given.__name__}' if isinstance(given, type) else dtype_name(given)}"
            for slot, given in zip(self.slots, types, strict=True)
            if given is not None
        )


def _signature(slots: str, *mixed: Row, uniform: Row = UNIFORM) -> Signature:
    names = tuple(slots.split())
    return Signature(names, (*mixed, *((dtype,) * len(names) for dtype in uniform)))


_DOT = _signature("x y result compute", *((half, half, half, f32) for half in HALVES))

SIGNATURES = {
    "axpy": _signature(
        "alpha x y compute",
        *((f32, half, half, f32) for half in HALVES),
        *((half, half, half, f32) for half in HALVES),
    ),
    "scal": _signature(
        "alpha x compute",
        *((f32, half, f32) for half in HALVES),
        *((half, half, f32) for half in HALVES),
        *((pair.to_real(), pair, pair) for pair in COMPLEX),
    ),
    "copy": _signature("x y"),
    "swap": _signature("x y"),
    "dot": _DOT,
    "dotc": _DOT,
    "nrm2": _signature(
        "x result compute",
        *((half, half, f32) for half in HALVES),
        *((pair, pair.to_real(), pair.to_real()) for pair in COMPLEX),
        *((pair, pair.to_real(), pair) for pair in COMPLEX),
        uniform=REAL,
    ),
    "asum": _signature("x result", *((pair, pair.to_real()) for pair in COMPLEX), uniform=REAL),
    "iamax": _signature("x"),
    "iamin": _signature("x"),
    "rot": _signature(
        "x y c s compute",
        *((half, half, half, half, f32) for half in HALVES),
        *((pair, pair, pair.to_real(), pair.to_real(), pair) for pair in COMPLEX),
        *((pair, pair, pair.to_real(), pair, pair) for pair in COMPLEX),
    ),
    "rotg": _signature("a b", uniform=(f64, c128, f32, c64, *HALVES)),
    "rotm": _signature("x y param", uniform=REAL),
    "rotmg": _signature("d1 d2 x1 y1", uniform=(f64, f32, *HALVES)),
    "gemm": _signature(
        "a b c alpha beta compute",
        *((half, half, half, f32, f32, f32) for half in HALVES),
        *((half, half, f32, f32, f32, f32) for half in HALVES),
        (i8, i8, i32, i32, i32, i32),
    ),
}


@cache
def resolve(routine: str, given: tuple[Given, ...]) -> Row:
    """The row that serves these types."""
    signature = SIGNATURES[routine]
    misfits = {
        row: sum(not _fits(mine, wanted) for mine, wanted in zip(given, row, strict=True))
        for row in signature.rows
    }
    fewest = min(misfits.values())
    nearest = [row for row, count in misfits.items() if count == fewest]
    if fewest == 0:
        return nearest[0]
    data = signature.slots.index("x") if "x" in signature.slots else 0
    nearest.sort(key=lambda row: not _fits(given[data], row[data]))  # a scalar is easier to change
    offered = "; ".join(f"({signature.describe(row)})" for row in nearest[:_NEAREST_SHOWN])
    raise UnsupportedError(
        f"{routine} does not support ({signature.describe(given)}). "
        f"The nearest that work: {offered}"
    )


def _fits(given: Given, wanted: torch.dtype) -> bool:
    if given is complex:
        return wanted.is_complex
    if given is float:
        return wanted.is_complex or wanted.is_floating_point
    return given in (None, int, wanted)


def working_type(dtype: torch.dtype) -> torch.dtype:
    """What arithmetic on `dtype` is done in. No kernel rounds a partial result to a half."""
    return f32 if dtype in HALVES else i32 if dtype == i8 else dtype
