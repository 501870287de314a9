"""Hadamard rotation, which spreads an outlier over a run of columns.

Each run is multiplied by a symmetric matrix that is its own inverse. Weights are stored rotated
and activations are rotated to match, which leaves their product as it was.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

USUAL_RUN = 256
LONGEST_RUN = 1024


@dataclass(frozen=True)
class Rotation:
    """A Kronecker power of one small matrix, scaled to be orthogonal.

    Radix 2 is `[[1, 1], [1, -1]]`. Radix 4 is the 4x4 of ones with -1 on the anti-diagonal, whose
    rows all have one sum, so it does not pile a run's mean into a single column.
    """

    run: int
    radix: int

    def __post_init__(self) -> None:
        valid = type(self.run) is type(self.radix) is int and self.radix in (2, 4)
        if not valid or self.run not in [self.radix**n for n in range(1, LONGEST_RUN.bit_length())]:
            raise ValueError(f"no rotation has runs of {self.run} and radix {self.radix}")
        if self.run > LONGEST_RUN:
            raise ValueError(f"a rotation spans at most {LONGEST_RUN} columns, not {self.run}")

    @classmethod
    def fitting(cls, columns: int, longest: int = USUAL_RUN) -> "Rotation | None":
        """Over the longest power of two that divides `columns`; None if that is under 4."""
        run = min(columns & -columns, longest)
        return cls(run, 4 if run.bit_length() % 2 else 2) if run >= 4 else None

    @property
    def strides(self) -> list[int]:
        """For each factor of the power, how far apart the columns are that it mixes."""
        return [1 << bit for bit in range(0, self.run.bit_length() - 1, self.radix // 2)]

    @property
    def gain(self) -> float:
        return float(self.run**-0.5)

    def apply(self, values: Tensor) -> Tensor:
        """Rotate the last axis. Generated code adds in this order too, and gets the same bits."""
        values = values * self.gain
        for stride in self.strides:
            parts = values.unflatten(-1, (-1, self.radix, stride)).unbind(-2)
            if self.radix == 2:
                mixed = [parts[0] + parts[1], parts[0] - parts[1]]
            else:
                mixed = [parts[i] + parts[i ^ 1] + (parts[i ^ 2] - parts[i ^ 3]) for i in range(4)]
            values = torch.stack(mixed, dim=-2).flatten(-3)
        return values
