"""Hadamard rotation, which spreads an outlier over a run of columns.

Each run is multiplied by one orthogonal matrix. Weights are stored rotated and activations are
rotated to match, which leaves their product as it was.

A *signed* rotation first flips some of the run's signs. It also serves a width that is no whole
number of runs, with one more run that ends where the row does. For 576 columns:

    first    [0, 256) and [256, 512)
    then     [320, 576)
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

USUAL_RUN = 256
LONGEST_RUN = 1024
SHORTEST_SIGNED_RUN = 32


@dataclass(frozen=True)
class Rotation:
    """A Kronecker power of one small matrix, scaled to be orthogonal.

    Radix 2 is `[[1, 1], [1, -1]]`. Radix 4 is the 4x4 of ones with -1 on the anti-diagonal, whose
    rows all have one sum, so it does not pile a run's mean into a single column. Signs do the same
    for radix 2, at any length.
    """

    run: int
    radix: int
    signed: bool = False

    def __post_init__(self) -> None:
        valid = type(self.run) is type(self.radix) is int and self.radix in (2, 4)
        if not valid or self.run not in [self.radix**n for n in range(1, LONGEST_RUN.bit_length())]:
            raise ValueError(f"no rotation has runs of {self.run} and radix {self.radix}")
        if self.run > LONGEST_RUN:
            raise ValueError(f"a rotation spans at most {LONGEST_RUN} columns, not {self.run}")
        if type(self.signed) is not bool or (self.signed and self.run < SHORTEST_SIGNED_RUN):
            raise ValueError(f"no rotation has runs of {self.run} and signs {self.signed!r}")

    @classmethod
    def fitting(cls, columns: int, longest: int = USUAL_RUN) -> "Rotation | None":
        """Over the longest power of two that divides `columns`; None if that is under 4."""
        run = min(columns & -columns, longest)
        return cls(run, 4 if run.bit_length() % 2 else 2) if run >= 4 else None

    @classmethod
    def covering(cls, columns: int) -> "Rotation | None":
        """A signed one, for any width of 32 or more. Half the usual run may spare an overlap."""
        run = min(1 << columns.bit_length() - 1, USUAL_RUN)
        if columns % USUAL_RUN == USUAL_RUN // 2:
            run = USUAL_RUN // 2
        return cls(run, 2, signed=True) if run >= SHORTEST_SIGNED_RUN else None

    def suits(self, columns: int) -> bool:
        return columns >= self.run if self.signed else columns % self.run == 0

    @property
    def strides(self) -> list[int]:
        """For each factor of the power, how far apart the columns are that it mixes."""
        return [1 << bit for bit in range(0, self.run.bit_length() - 1, self.radix // 2)]

    @property
    def gain(self) -> float:
        return float(self.run**-0.5)

    @cached_property
    def gains(self) -> tuple[float, ...]:
        """The gain for each column of a run, with its sign.

        The signs are the Rudin-Shapiro sequence, whose own transform is nearly flat: column `i` is
        negated if its binary digits hold an odd number of neighbouring ones.
        """
        flips = (self.signed and (i & i >> 1).bit_count() % 2 for i in range(self.run))
        return tuple(-self.gain if flip else self.gain for flip in flips)

    def spans(self, columns: int) -> list[slice]:
        """The stretches of whole runs, in the order in which they are rotated."""
        spare = columns % self.run
        return [slice(0, columns - spare), *[slice(columns - self.run, columns)] * bool(spare)]

    def apply(self, values: Tensor, *, inverse: bool = False) -> Tensor:
        """Rotate the last axis. Generated code adds in this order too, and gets the same bits."""
        spans = self.spans(values.shape[-1])
        for span in reversed(spans) if inverse else spans:
            rotated = self._whole_runs(values[..., span], inverse)
            values = torch.cat([values[..., : span.start], rotated, values[..., span.stop :]], -1)
        return values

    def _whole_runs(self, values: Tensor, inverse: bool) -> Tensor:
        # With each run down a column, every step adds long contiguous rows.
        runs, gains = values.reshape(-1, self.run).T, values.new_tensor(self.gains)[:, None]
        runs = runs.contiguous() * (self.gain if inverse else gains)
        for stride in self.strides:
            parts = runs.unflatten(0, (-1, self.radix, stride)).unbind(1)
            if self.radix == 2:
                mixed = [parts[0] + parts[1], parts[0] - parts[1]]
            else:
                mixed = [parts[i] + parts[i ^ 1] + (parts[i ^ 2] - parts[i ^ 3]) for i in range(4)]
            runs = torch.stack(mixed, dim=1).flatten(0, 2)
        return (runs * gains.sign() if inverse else runs).T.reshape(values.shape)


def rotated_inputs(x: Tensor, rotation: Rotation | None, column_scales: Tensor | None) -> Tensor:
    """Activations as the codes of a weight with these two meet them."""
    if column_scales is not None:
        x = x * column_scales.to(x.dtype)
    return x if rotation is None else rotation.apply(x)
