"""Low-precision kernels for PyTorch.

The public interface is what `__all__` lists here, in `bitlathe.nn` and in `bitlathe.ops`.
Every other module and name is private and may change in any release.
"""

from bitlathe import ops
from bitlathe.dispatch import UnsupportedError, explain, limit_isa
from bitlathe.formats.scheme import Scheme
from bitlathe.ops._qweight import QWeight

__version__ = "0.1.0"
__all__ = ["QWeight", "Scheme", "UnsupportedError", "explain", "limit_isa", "ops"]
