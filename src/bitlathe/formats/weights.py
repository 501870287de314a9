"""What a quantized weight's numbers mean, apart from how they lie in memory."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.formats.names import dtype_name
from bitlathe.formats.numbers import Integer

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
SCALE_DTYPES = (torch.float32, torch.bfloat16)


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `(code - zero_code) * scale + offset`, with a scale for each group of a row."""

    number: Integer
    group: int | None  # columns that share a scale; None for the whole row
    offset: bool
    scale_dtype: torch.dtype  # of the offsets too

    @property
    def zero_code(self) -> int:
        """An offset already places the grid, so codes then count up from it."""
        return 0 if self.offset else self.number.zero_code

    @property
    def largest_magnitude(self) -> int:
        return max(self.zero_code, self.number.top_code - self.zero_code)

    @property
    def parts(self) -> int:
        """Floats stored for each group."""
        return 2 if self.offset else 1

    def groups(self, columns: int) -> int:
        return 1 if self.group is None else -(-columns // self.group)

    def __str__(self) -> str:
        span = "per row" if self.group is None else f"in groups of {self.group}"
        wide = self.group is not None and self.scale_dtype == torch.float32
        return (
            f"{self.number.name} {span}"
            + (" with offsets" if self.offset else "")
            + (f" ({dtype_name(self.scale_dtype)} scales)" if wide else "")
        )


@dataclass(frozen=True)
class Coded:
    """Matrices of codes with their scales, unpacked: what `fit` makes and layouts pack."""

    format: WeightFormat
    codes: Tensor  # uint8 [..., rows, columns]
    scaling: Tensor  # scale_dtype [..., rows, groups, parts]: the scale, then any offset

    def values(self) -> Tensor:
        """The weights in float32."""
        columns = self.codes.shape[-1]
        scaling = self.scaling.float()
        if self.format.group is not None:
            group_of = torch.arange(columns, device=scaling.device) // self.format.group
            scaling = scaling[..., group_of, :]
        values = (self.codes.float() - self.format.zero_code) * scaling[..., 0]
        return values + scaling[..., 1] if self.format.offset else values
