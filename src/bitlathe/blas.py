"""Mixed-precision BLAS on torch tensors and NumPy arrays: level 1 and GEMM."""

from bitlathe.ops.blas import *  # noqa: F403
from bitlathe.ops.blas import __all__ as __all__
