"""*Bounded* int8 weights: four of their products with unsigned bytes can be summed in 16 bits.

Of every eight columns, 0, 1, 4 and 5 are a *four*, and so are 2, 3, 6 and 7: those meet in one
16-bit lane. The positive levels of a four sum to at most `BOUND`, and so do the negative ones.
"""

import torch
from torch import Tensor

BOUND = 128  # 255 * 128 = 32640


def sums_by_sign(matrix: Tensor) -> Tensor:
    """For each entry, the magnitude of the sum of those in its four that have its sign."""
    columns = matrix.shape[-1]
    fours = torch.unflatten(torch.nn.functional.pad(matrix, (0, -columns % 8)), -1, (-1, 2, 2, 2))
    above, below = (side.clamp(min=0).sum((-3, -1), keepdim=True) for side in (fours, -fours))
    return torch.where(fours > 0, above, below).flatten(-4)[..., :columns]
