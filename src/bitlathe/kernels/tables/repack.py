"""The candidates for reading a checkpoint: its checksums, and moving its codes into panels."""

from functools import partial

from torch import Tensor

from bitlathe.dispatch import Candidate, Table
from bitlathe.formats.checksum import checksum_of
from bitlathe.formats.panels import Panels
from bitlathe.formats.streams import from_stream
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu import checksum, repack
from bitlathe.kernels.problems.linear import (
    ChecksumKernel,
    ChecksumProblem,
    RepackKernel,
    RepackProblem,
)
from bitlathe.kernels.requirements import ON_CPU


def _reference(layout: Panels, stream: Tensor, buffer: Tensor) -> None:
    layout.put_codes(buffer, from_stream(stream, layout.format.number.bits, layout.columns))


_CANDIDATES: list[Candidate[RepackProblem, RepackKernel]] = [
    Candidate(f"repack.{name}", partial(repack.build, target), [ON_CPU], target)
    for name, target in TARGETS.items()
]
_CANDIDATES += [Candidate("repack.reference", lambda _: _reference)]

REPACK = Table("repack", _CANDIDATES)

_CHECKSUMS: list[Candidate[ChecksumProblem, ChecksumKernel]] = [
    Candidate(f"checksum.{name}", partial(checksum.build, target), [ON_CPU], target)
    for name, target in TARGETS.items()
]
_CHECKSUMS += [Candidate("checksum.reference", lambda _: lambda data: checksum_of([data]))]

CHECKSUM = Table("checksum", _CHECKSUMS)
