"""From a convolution's kernel and geometry to steps, for eager calls and plans alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from bitlathe.jit.targets import Target
from bitlathe.kernels.cpu.conv.slots import Addresses, Table, laid_out
from bitlathe.kernels.cpu.conv.tiling import Tiling
from bitlathe.kernels.problems.geometry import Geometry
from bitlathe.kernels.steps import WORTH_SHARING, Argument, Code, Kernel, NativeCall, Slot, Step


class Launch(NamedTuple):
    """One run of a kernel: its boxes, its stripes' width, and the slots of its own."""

    tiling: Tiling
    width: int
    own: Sequence[Slot]


class Generator(Kernel, Protocol):
    """One function that serves every geometry."""

    def launches(self, target: Target, geometry: Geometry) -> list[Launch]: ...


def conv_steps(
    kernel: Generator, target: Target, geometry: Geometry, addresses: Addresses
) -> list[Step]:
    code = Code(target.name, kernel)
    is_small = math.prod(geometry.output_shape) * geometry.columns <= WORTH_SHARING
    blocks = (
        laid_out(addresses, tiling.common(width), *tiling.axes(), own)
        for tiling, width, own in kernel.launches(target, geometry)
    )
    return [Step(code, slots, is_small=is_small, claims=True) for slots in blocks]


def native_call(kernel: Generator, target: Target, geometry: Geometry, operands: int) -> NativeCall:
    """It takes `x`, the weight, `out`, and then that many operands of the epilogue."""
    x, weight, out, *rest = map(Argument, range(3 + operands))
    addresses = Addresses(x, weight, out, Table(rest))
    return NativeCall(conv_steps(kernel, target, geometry, addresses))
