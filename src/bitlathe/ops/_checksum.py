"""The checksum of a tensor's bytes, at the speed of memory."""

import torch
from torch import Tensor

from bitlathe.formats.checksum import checksum_of
from bitlathe.kernels.problems.linear import ChecksumProblem
from bitlathe.kernels.tables.repack import CHECKSUM
from bitlathe.ops._operands import is_observed, is_plain

_WORTH_A_KERNEL = 1 << 19  # bytes


def checksum(tensor: Tensor) -> int:
    if tensor.nbytes < _WORTH_A_KERNEL or is_observed() or not is_plain(tensor):
        return checksum_of([tensor])
    _, kernel = CHECKSUM.choose(ChecksumProblem(tensor.device.type))
    return kernel(tensor.contiguous().view(-1).view(torch.uint8))
