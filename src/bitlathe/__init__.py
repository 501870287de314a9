"""Low-precision kernels for PyTorch.

The public interface is what `__all__` lists here and in `bitlathe.nn`, `bitlathe.ops` and
`bitlathe.blas`. Every other module and name is private and may change in any release.
"""

from bitlathe import blas, nn, ops
from bitlathe.bench.comparison import compare
from bitlathe.dispatch import UnsupportedError, explain, limit_isa
from bitlathe.formats.scheme import Scheme
from bitlathe.graph.compiled import compile
from bitlathe.integrations.adapters.merging import merge_adapters
from bitlathe.integrations.config import BitlatheConfig
from bitlathe.integrations.load import load
from bitlathe.models.checkpoints.saving import save
from bitlathe.models.convert import dequantize, quantize
from bitlathe.models.dynamic import quantize_dynamic
from bitlathe.models.report import report
from bitlathe.ops._qtensor import QTensor, QType
from bitlathe.ops._qweight import QWeight
from bitlathe.ops._rounding import round_gradients

__version__ = "0.1.0"
__all__ = [
    "BitlatheConfig",
    "QTensor",
    "QType",
    "QWeight",
    "Scheme",
    "UnsupportedError",
    "blas",
    "compare",
    "compile",
    "dequantize",
    "explain",
    "limit_isa",
    "load",
    "merge_adapters",
    "nn",
    "ops",
    "quantize",
    "quantize_dynamic",
    "report",
    "round_gradients",
    "save",
]
