"""Looking up rows of a quantized table."""

import torch
from torch import Tensor

from bitlathe.dispatch import record
from bitlathe.kernels.lookup import EMBEDDING
from bitlathe.kernels.problems import LookupProblem
from bitlathe.ops._qweight import QWeight


def embedding(indices: Tensor, weight: QWeight) -> Tensor:
    """The rows of `weight` that `indices` names. Only those rows are decoded."""
    rows, columns = weight._layout.shape
    problem = LookupProblem(weight._header.format, weight.dtype, weight.device.type)
    choice, kernel = EMBEDDING.choose(problem)
    record(choice)
    out = torch.empty((*indices.shape, columns), dtype=weight.dtype, device=weight.device)
    if indices.numel():
        for index in map(int, indices.aminmax()):
            if not 0 <= index < rows:
                raise IndexError(f"index {index} is out of range for a table of {rows} rows")
        kernel(weight._layout, weight._buffer, indices.long().contiguous(), out)
    return out
