import pytest
import torch

import bitlathe as bl
from bitlathe.formats.catalog import NUMBERS
from bitlathe.formats.rotation import Rotation

pytestmark = pytest.mark.gpu

# Every width, so every mix of planes, and every kind of float.
NAMES = [
    *("uint1", "int2", "int3", "int4", "int5", "uint6", "int7", "int8", "int9", "fp10", "ufp11"),
    *("int12", "fp13", "uint14", "int15", "int16", "nf4", "fp4", "ufp3", "fp16", "bf16"),
    *(name for name in NUMBERS if name.startswith("float8_e") and "fnu" not in name[-3:]),
]


def both(device, function, weight):
    with bl.limit_isa("reference"):
        expected = function(weight)
    results = []
    (choice,) = bl.explain(lambda: results.append(function(weight.to(device))))
    assert choice.target == "cuda"
    return results[0].cpu(), expected


@pytest.mark.parametrize("name", NAMES)
def test_formats_decode_to_the_same_bits(device, name):
    weight = bl.QWeight.from_float(torch.randn(19, 67) ** 3, name)
    assert torch.equal(*both(device, bl.QWeight.dequantize, weight))


@pytest.mark.parametrize(
    "settings", [{}, {"codebook": True}, {"hadamard": True, "svd_rank": 2}], ids=str
)
def test_embedding(device, settings):
    weight = bl.QWeight.from_float(torch.randn(50, 136), bl.Scheme("int4", **settings))
    indices = torch.tensor([[49, 0, 17], [17, 32, 5]], dtype=torch.int32)
    torch.testing.assert_close(
        *both(device, lambda w: bl.ops.embedding(indices.to(w.device), w), weight)
    )


def test_halves_stay_finite(device):
    weight = bl.QWeight.from_float((torch.randn(16, 32) * 9e4).clamp(-65504, 65504).half(), "int3")
    actual, expected = both(device, bl.QWeight.dequantize, weight)
    assert actual.isfinite().all()
    assert torch.equal(actual, expected)


def test_an_unchecked_index_reads_nothing(device):
    from bitlathe.kernels.gpu.lookup import run_lookup

    weight = bl.QWeight.from_float(torch.randn(20, 32)).to(device)
    out = torch.zeros(4, 32, device=device)
    run_lookup(weight._layout, weight._buffer, torch.tensor([-1, 20, 2**40, 3], device=device), out)
    assert out[:3].isnan().all()
    assert torch.equal(out[3], weight.dequantize()[3])


@pytest.mark.parametrize("rotation", [Rotation(4, 4), Rotation(32, 2), Rotation(256, 4)], ids=str)
def test_rotation_has_the_same_bits(device, rotation):
    from bitlathe.kernels.gpu.activations import rotate

    x = torch.randn(3, 512)
    assert torch.equal(rotate(x.to(device), rotation).cpu(), rotation.apply(x))
