"""Scaled dot-product attention with grouped heads, over keys and values that lie in pages.

    operands   the argument block; finding a run's rows and pages
    rows       queries, keys and values, from floats to codes
    store      the kernel that writes keys and values into pages
    attend     the kernel that reads them: softmax a segment at a time, and sharing the work
    tile       its two products

The pages belong to a KV cache, or are scratch memory that is filled for one call.
"""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from bitlathe.formats.pages import Place, Runs
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32
from bitlathe.kernels.cpu.attention.attend import Attend
from bitlathe.kernels.cpu.attention.operands import ARGUMENTS
from bitlathe.kernels.cpu.attention.store import StoreKeys
from bitlathe.kernels.problems.attention import AttentionProblem, Extras
from bitlathe.kernels.steps import Code, NativeCall, Scratch, Slot, Step, named

_NO_WINDOW = 1 << 60


class InCache(NamedTuple):
    runs: Slot  # as `Runs.packed`
    run_count: Slot
    shelf: int
    offset: int


class InScratch(NamedTuple):
    pages: Slot  # for each sample and key head, enough for that many keys
    keys: Slot
    spans: Slot = None  # of a ragged batch


@dataclass(frozen=True)
class GeneratedAttention:
    """The operands of its steps are tensors, or a plan's views of them."""

    target: Target
    problem: AttentionProblem

    def store(self, key: Tensor, value: Tensor, runs: Runs, place: Place) -> None:
        NativeCall([self.store_step(key, value, _in_cache(runs, place))])()

    def attend(self, query: Tensor, runs: Runs, place: Place, extras: Extras, out: Tensor) -> None:
        NativeCall([self.attend_step(query, _in_cache(runs, place), *extras, out)])()

    def store_step(self, key: Any, value: Any, pages: InCache | InScratch) -> Step:
        kernel = StoreKeys(self.problem.layout, self.problem.dtype, isinstance(pages, InCache))
        slots = _block(key, key.shape[1], pages, {"key": key, "value": value})
        return Step(Code(self.target.name, kernel), slots)

    def attend_step(
        self, query: Any, pages: InCache | InScratch, mask: Any, sinks: Any, out: Any
    ) -> Step:
        problem, scoring = self.problem, self.problem.scoring
        kernel = Attend(
            problem.layout,
            problem.dtype,
            problem.group,
            problem.mask_dtype,
            has_softcap=bool(scoring.softcap),
            has_sinks=problem.has_sinks,
            is_cached=isinstance(pages, InCache),
        )
        thread_bytes = sum(kernel.thread_floats(self.target).values()) * F32.size
        # Segments are shared out only among few queries with many keys.
        is_square = isinstance(pages, InScratch) and pages.keys == query.shape[2]
        slots = _block(
            query,
            query.shape[1] // problem.group,
            pages,
            {"query": query, "mask": mask, "out": out},
            scale=_bits(scoring.scale),
            softcap=_bits(scoring.softcap or 0),
            causal=int(scoring.causal),
            window=scoring.window or _NO_WINDOW,
            sinks=_address(sinks),
            scratch=Scratch(thread_bytes, 0 if is_square else kernel.shared_bytes),
        )
        return Step(Code(self.target.name, kernel), slots, claims=True)


def _in_cache(runs: Runs, place: Place) -> InCache:
    return InCache(runs.packed.data_ptr(), len(runs.packed), *place)


def _block(
    rows: Any, key_heads: Slot, pages: InCache | InScratch, tensors: dict[str, Any], **more: Slot
) -> list[Slot]:
    slots: dict[str, Slot] = dict.fromkeys(ARGUMENTS.names) | pages._asdict() | more
    slots |= {"batch": rows.shape[0], "tokens": rows.shape[2], "key_heads": key_heads}
    for name, tensor in tensors.items():
        if tensor is not None:
            batch, head, row, _ = tensor.stride() if isinstance(tensor, Tensor) else tensor.strides
            slots |= {name: _address(tensor), f"{name}_batch": batch}
            slots |= {f"{name}_head": head, f"{name}_row": row}
    return named(ARGUMENTS, **slots)


def _address(operand: Any) -> Slot:
    return operand.data_ptr() if isinstance(operand, Tensor) else operand


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")
