"""One file for each instruction set."""

from bitlathe.jit.targets.amx import AMX
from bitlathe.jit.targets.avx2 import AVX2
from bitlathe.jit.targets.avx512 import AVX512
from bitlathe.jit.targets.avx512_bf16 import AVX512_BF16
from bitlathe.jit.targets.avx512_vnni import AVX512_VNNI
from bitlathe.jit.targets.avx_vnni import AVX_VNNI
from bitlathe.jit.targets.neon import NEON
from bitlathe.jit.targets.neon_bf16 import NEON_BF16
from bitlathe.jit.targets.neon_dot import NEON_DOT
from bitlathe.jit.targets.neon_i8mm import NEON_I8MM
from bitlathe.jit.targets.portable import PORTABLE
from bitlathe.jit.targets.sse42 import SSE42
from bitlathe.jit.targets.target import Target, Tile

_X86 = (AMX, AVX512_BF16, AVX512_VNNI, AVX512, AVX_VNNI, AVX2, SSE42)
_ARM = (NEON_BF16, NEON_I8MM, NEON_DOT, NEON)
TARGETS = {target.name: target for target in (*_X86, *_ARM, PORTABLE)}  # best first

__all__ = ["TARGETS", "Target", "Tile"]
