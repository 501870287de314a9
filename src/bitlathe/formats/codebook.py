"""A learned codebook: integer levels, held in a form that a byte shuffle can look up.

The top four bits of a code pick one of 16 *ramps*, and any others count steps along it. Up to 4
bits every level is thus free. Past that the best levels lie on a smooth curve, which ramps follow.

    ramps    [start, step][16]    int16
"""

import torch
from torch import Tensor

RAMP_BITS = 4
RAMPS = 1 << RAMP_BITS
LARGEST_LEVEL = 2047


def step_bits(bits: int) -> int:
    return max(0, bits - RAMP_BITS)


def ramp_levels(ramps: Tensor, bits: int) -> Tensor:
    """Every code's level, in float32, from `[..., 2, RAMPS]`."""
    starts, steps = ramps.float().unsqueeze(-1).unbind(-3)
    levels = starts + steps * torch.arange(1 << step_bits(bits), device=ramps.device)
    return levels.flatten(-2)[..., : 1 << bits]
