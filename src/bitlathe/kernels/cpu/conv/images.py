"""What a convolution with a quantized filter reads and writes: floats, or the codes of a range."""

from dataclasses import dataclass

from bitlathe.formats.routes import Route
from bitlathe.jit.types import F32, I8, Type
from bitlathe.kernels.cpu.code_range import CodeRange
from bitlathe.kernels.cpu.conv.frame import Frame
from bitlathe.kernels.cpu.conv.tiling import ChannelBlock
from bitlathe.kernels.cpu.conv.window import Window
from bitlathe.kernels.cpu.decode import PackedMatrix


@dataclass(frozen=True)
class Images:
    types: tuple[Type, Type]  # of the input and the output; I8 for codes
    blocks: tuple[ChannelBlock, ChannelBlock]
    fixed: Route | None  # the route, if it rounds the input to bytes within a calibrated range

    @property
    def in_codes(self) -> bool:
        """Whether the window may hold integers. Between floats it may not: NaN has to pass."""
        return self.fixed is not None and I8 in self.types

    def range(self, frame: Frame, weights: PackedMatrix) -> CodeRange:
        """Codes come with their range, since layers that share them may have several."""
        assert self.fixed is not None
        given = frame.v.pointer(frame.addresses.x_range, F32)
        ends = given if self.types[0] == I8 else weights.extra("input_range")
        low, high = ends.load(), (ends + 1).load()
        if self.fixed.has_zero_point:
            return CodeRange.of(low, high)
        absmax = frame.v.maximum(-low, high)
        return CodeRange.of(-absmax, absmax)

    def float_window(self, frame: Frame, weights: PackedMatrix) -> Window:
        """It holds what the route makes of the input, if that is fixed."""
        convert = self.range(frame, weights).values if self.fixed else None
        return Window(frame, self.types[0], F32, convert)
