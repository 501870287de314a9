"""The argument block: all that a kernel is told, as named 64-bit slots."""

import struct

from bitlathe.jit.builder import Builder
from bitlathe.jit.types import Type
from bitlathe.jit.values import Pointer, Value


class Arguments:
    """Python fills a block with `pack(*values)`, in the order of the names. Kernels use names."""

    def __init__(self, *names: str) -> None:
        self.names = names
        self.pack = struct.Struct(f"{len(names)}q").pack

    def integer(self, v: Builder, name: str) -> Value:
        return (v.arguments + self.names.index(name)).load()

    def pointer(self, v: Builder, name: str, type: Type) -> Pointer:
        return v.pointer(self.integer(v, name), type)
