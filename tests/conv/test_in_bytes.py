"""The kernel that takes a static convolution's codes, against float64, between guard pages."""

import pytest
import torch
from torch import nn

import bitlathe as bl
from bitlathe.formats.routes import STATIC_BYTES
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels import steps
from bitlathe.kernels.cpu.conv.binding import conv_steps
from bitlathe.kernels.cpu.conv.slots import Addresses, Table
from bitlathe.kernels.problems.conv import ConvProblem
from bitlathe.kernels.tables.fused import CONV
from bitlathe.ops._conv_settings import Settings
from support.guard import guarded


def guarded_scratch(size):
    owner = guarded(torch.full((size,), 255, dtype=torch.uint8))
    return size, owner.data_ptr(), owner


@pytest.mark.parametrize("zero", [-127, 9], ids=["after a ReLU", "with compensation"])
@pytest.mark.parametrize(
    ("inputs", "outputs", "options"),
    [
        (64, 40, {"kernel_size": (3, 4), "padding": 1}),
        (64, 7, {"kernel_size": (2, 3), "stride": 2, "dilation": 2, "padding": 3}),
        (70, 33, {"kernel_size": 1}),
        (256, 17, {"kernel_size": 1, "stride": 2}),
        (3, 20, {"kernel_size": 7, "stride": 2, "padding": 3}),
        (80, 96, {"kernel_size": 3, "groups": 2, "padding": 1, "padding_mode": "reflect"}),
    ],
)
def test_sums_are_exact(isa, inputs, outputs, options, zero, monkeypatch):
    if isa not in ("avx_vnni", "avx512_vnni", "avx512_bf16"):
        pytest.skip("the kernel is for VNNI")
    floats = nn.Conv2d(inputs, outputs, bias=False, **options)
    layer = bl.quantize(floats, bl.Scheme(static=True), calibration=[torch.randn(1, inputs, 9, 9)])
    weight, groups, shape = layer.weight._qweight, layer.groups, (2, inputs, 23, 19)
    settings = Settings.of(layer.kernel_size, layer.stride, layer.padding, layer.dilation, groups)
    settings = settings._replace(padding_mode=layer.padding_mode)
    geometry = settings.geometry(shape, inputs // groups, outputs // groups)
    format, types = weight._header.format, (torch.int8, "cpu", True, torch.float32)
    choice, kernel = CONV.choose(ConvProblem(geometry, format, STATIC_BYTES, True, *types))

    codes = guarded(torch.randint(-127, 128, shape, dtype=torch.int8).movedim(1, -1))
    codes[0, :4] = 127
    out = guarded(torch.full(geometry.output_shape, torch.nan).movedim(1, -1))
    ends, packed = torch.tensor([-127.0 - zero, 127.0 - zero]), guarded(weight._buffer)
    addresses = Addresses(*(x.data_ptr() for x in (codes, packed, out)), Table([]), ends.data_ptr())
    monkeypatch.setattr(steps, "scratch", guarded_scratch)
    steps.NativeCall(conv_steps(kernel, TARGETS[isa], geometry, addresses))()

    floats.weight.data = layer.weight.dequantize().double()
    expected = floats(codes.movedim(-1, 1).double() - zero)
    assert choice.kernel.startswith("conv.bytes.")
    torch.testing.assert_close(out.movedim(-1, 1).double(), expected, rtol=1e-5, atol=1e-4)
