"""The routines of `bitlathe.blas`, which is their public name."""

from bitlathe.ops.blas._gemm import gemm
from bitlathe.ops.blas._reductions import asum, dot, dotc, iamax, iamin, nrm2
from bitlathe.ops.blas._rotations import rotg, rotmg
from bitlathe.ops.blas._updates import axpy, copy, rot, rotm, scal, swap

__all__ = [
    "asum",
    "axpy",
    "copy",
    "dot",
    "dotc",
    "gemm",
    "iamax",
    "iamin",
    "nrm2",
    "rot",
    "rotg",
    "rotm",
    "rotmg",
    "scal",
    "swap",
]
