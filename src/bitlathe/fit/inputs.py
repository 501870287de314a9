"""What calibration learns about the rows that one matrix is multiplied by."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.formats.rotation import Rotation, rotated_inputs

_LARGEST = 1e15  # sums of squares must stay finite
_STRIP = 256
_FARTHEST = 0.75  # that a row is from the float model's, over its length
# A full correction would fit the noise of a few thousand rows.
_OF_DRIFT, _OF_SHORTFALL, _RIDGE = 0.7, 0.5, 8.0
# The moments of wider inputs would take gigabytes, so those get importance but no feedback.
WIDEST_MOMENTS = 1 << 14


def bytes_for(columns: int) -> int:
    """What an `Inputs` of this width holds."""
    return 4 * columns * (columns if columns <= WIDEST_MOMENTS else 1)


@dataclass
class Inputs:
    """Sums over all rows seen, after the format's column scales and rotation."""

    rotation: Rotation | None
    column_scales: Tensor | None = None
    energy: Tensor | None = None  # [columns]: the sum of squares
    moments: Tensor | None = None  # [columns, columns]: the sum of outer products
    drift: Tensor | None = None  # likewise, of what quantizing took from a row, and the row
    shortfall: Tensor | None = None  # [outputs, columns]: likewise, of its misses and the row
    count: int = 0
    low: float = 0.0
    high: float = 0.0

    def add(self, rows: Tensor, exact: Tensor | None = None, misses: Tensor | None = None) -> None:
        """If `rows` have come through quantized layers, give either the float model's `exact` ones,
        or the `misses`: what the float weight's outputs from `rows` fall short by.
        """
        rows = rotated_inputs(rows.float(), self.rotation, self.column_scales)
        self.widen_range(rows)
        columns = rows.shape[1]
        if self.energy is None:
            self.energy = rows.new_zeros(columns)
            self.moments = rows.new_zeros(columns, columns) if columns <= WIDEST_MOMENTS else None
        self.count += len(rows)
        self.energy += rows.square().sum(0)
        if self.moments is not None:
            for start in range(0, columns, _STRIP):  # the lower triangle says it all
                stop = start + _STRIP
                self.moments[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])
            if exact is not None and exact.shape == rows.shape:
                self._add_drift(rows, exact)
            if misses is not None:
                lacking = misses.float().T @ rows
                self.shortfall = lacking if self.shortfall is None else self.shortfall + lacking

    def _add_drift(self, rows: Tensor, exact: Tensor) -> None:
        lost = rotated_inputs(exact.float(), self.rotation, self.column_scales) - rows
        # A router may give an expert other tokens than before, and those rows are no pairs.
        are_pairs = lost.norm(dim=1, keepdim=True) < _FARTHEST * rows.norm(dim=1, keepdim=True)
        if lost.any():
            if self.drift is None:
                self.drift = rows.new_zeros(rows.shape[1], rows.shape[1])
            self.drift.addmm_(lost.where(are_pairs, 0.0).T, rows)

    def widen_range(self, values: Tensor) -> None:
        low, high = map(float, values.aminmax())
        if not -_LARGEST < low <= high < _LARGEST:
            raise ValueError(
                "the calibration batches give it inputs that are NaN, infinite or huge"
            )
        self.low, self.high = min(self.low, low), max(self.high, high)

    def importance(self) -> Tensor | None:
        """How much each column's error matters, around 1. None if all inputs were zero."""
        if self.energy is None or not self.energy.mean() > 0:
            return None
        # The fewer rows there are for each column, the more directions went unseen, so the more is
        # added. It follows the median, since a few huge inputs can make up most of the mean.
        energy = self.energy / self.energy.mean()
        doubt = min(max(len(energy) / self.count, 0.02), 1.0)
        return energy * 1.003 + doubt * energy.median().clamp(min=1e-3)

    def damped_moments(self) -> Tensor | None:
        """Positive definite, with the importance as their diagonal."""
        importance = self.importance()
        if importance is None or self.energy is None or self.moments is None:
            return None
        lower = self.moments.tril(-1).div_(self.energy.mean())
        return (lower + lower.T).diagonal_scatter(importance)

    def corrected(self, matrix: Tensor, moments: Tensor) -> Tensor:
        """The weights that come nearest to the float model's outputs from the rows seen.

        Rounding these with feedback is what Qronos does (Zhang et al., 2025). A ridge keeps
        them near to `matrix` in the directions that few rows have shown.
        """
        pull = None if self.drift is None else matrix.float() @ self.drift * _OF_DRIFT
        pull = pull if self.shortfall is None else self.shortfall * _OF_SHORTFALL
        if pull is None or self.energy is None:
            return matrix
        diagonal = moments.diagonal()
        ridge = _RIDGE * len(diagonal) / self.count * diagonal.median()
        factor, failed = torch.linalg.cholesky_ex(moments.diagonal_scatter(diagonal + ridge))
        change = torch.cholesky_solve(pull.div_(self.energy.mean()).T, factor).T
        return matrix if failed or not change.isfinite().all() else matrix + change
