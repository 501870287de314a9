"""The candidates for moving a checkpoint's codes into panels."""

from functools import partial

from torch import Tensor

from bitlathe.dispatch import Candidate, Table
from bitlathe.formats.panels import Panels
from bitlathe.formats.streams import from_stream
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu import repack as generated
from bitlathe.kernels.problems.linear import RepackKernel, RepackProblem
from bitlathe.kernels.requirements import ON_CPU


def _reference(layout: Panels, stream: Tensor, buffer: Tensor) -> None:
    layout.put_codes(buffer, from_stream(stream, layout.format.number.bits, layout.columns))


_CANDIDATES: list[Candidate[RepackProblem, RepackKernel]] = [
    Candidate(f"repack.{name}", partial(generated.build, target), [ON_CPU], target)
    for name, target in TARGETS.items()
]
_CANDIDATES += [Candidate("repack.reference", lambda _: _reference)]

REPACK = Table("repack", _CANDIDATES)
