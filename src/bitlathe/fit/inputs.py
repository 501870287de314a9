"""What calibration learns about the rows that one matrix is multiplied by."""

from dataclasses import dataclass

from torch import Tensor

from bitlathe.formats.rotation import Rotation, rotated_inputs

_LARGEST = 1e15  # sums of squares must stay finite
_STRIP = 256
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
    count: int = 0
    low: float = 0.0
    high: float = 0.0

    def add(self, rows: Tensor) -> None:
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
