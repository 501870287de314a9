"""The candidates for a LoRA on a linear layer."""

from functools import partial

from bitlathe.dispatch import Candidate, Table
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu import low_rank as generated
from bitlathe.kernels.problems.low_rank import LowRankKernel, LowRankProblem
from bitlathe.kernels.reference import low_rank as reference

LOW_RANK: Table[LowRankProblem, LowRankKernel] = Table(
    "low_rank",
    [
        *(
            Candidate(f"low_rank.{name}", partial(generated.build, target), target=target)
            for name, target in TARGETS.items()
        ),
        Candidate("low_rank.reference", reference.build),
    ],
)
