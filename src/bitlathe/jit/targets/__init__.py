"""One file for each instruction set."""

from bitlathe.jit.targets.avx2 import AVX2
from bitlathe.jit.targets.portable import PORTABLE
from bitlathe.jit.targets.target import Target, Tile

TARGETS = {target.name: target for target in (AVX2, PORTABLE)}  # best first

__all__ = ["TARGETS", "Target", "Tile"]
