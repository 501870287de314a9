"""A GPU kernel checks itself before its first use, and steps aside if it fails."""

import warnings

import pytest
import torch

import bitlathe as bl
from bitlathe.dispatch import cuda
from bitlathe.kernels.gpu import checks
from bitlathe.kernels.tables.linear import LINEAR

pytestmark = pytest.mark.gpu


@pytest.fixture
def device(checked_device, monkeypatch):
    monkeypatch.setattr(LINEAR, "_chosen", {})
    return checked_device


def linear(device, rows=3, route="int8"):
    layer, x = torch.nn.Linear(40, 16), torch.randn(rows, 40)
    return bl.quantize(layer, bl.Scheme(matmul=route, hadamard=False)).to(device), x.to(device)


def conv(device):
    layer = bl.quantize(torch.nn.Conv2d(4, 16, 3), bl.Scheme(matmul="int8"))
    return layer.to(device), torch.randn(1, 4, 4, 4, device=device)


def embedding(device):
    return bl.quantize(torch.nn.Embedding(20, 32)).to(device), torch.tensor([3, 19], device=device)


def dequantize(device):
    return bl.QWeight.from_float(torch.randn(2, 16, 32), "int4").to(device).dequantize, None


def elementwise(device):
    type = bl.QType("qint8", 0.02)
    x = bl.QTensor(torch.randint(-99, 99, (5, 9), dtype=torch.int8, device=device), type)
    return lambda x: bl.ops.elementwise("tanh", x, out_type=type).codes, x


def run(function, x):
    """The one choice, and the warnings. The result must be the reference's."""
    results = []
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.filterwarnings("always", "bitlathe")
        (choice,) = bl.explain(lambda: results.append(function(x)))
    with bl.limit_isa("reference"), torch.no_grad():
        torch.testing.assert_close(results[0], function(x), rtol=0, atol=1e-2)
    return choice, [str(warning.message) for warning in caught]


OPERATORS = [linear, conv, embedding, dequantize, elementwise]


@pytest.mark.parametrize("make", OPERATORS)
def test_a_sound_kernel_is_checked_and_kept(device, monkeypatch, make):
    function, x = make(device)
    verdicts, require, state = [], checks._require_close, torch.get_rng_state()
    monkeypatch.setattr(checks, "_require_close", lambda *a, **k: verdicts.append(require(*a, **k)))
    choice, caught = run(function, x)
    assert (choice.target, caught) == ("cuda", [])
    assert len(verdicts) == 1 or device == "cuda"  # where an earlier test may have checked it
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("make", OPERATORS)
def test_without_a_compiler_the_reference_answers(device, monkeypatch, make):
    from triton.runtime.jit import KernelInterface

    def launcher(*_):
        raise RuntimeError("Failed to find C compiler.")

    function, x = make(device)
    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    choice, caught = run(function, x)
    assert choice.target == "reference"
    assert "C compiler" in caught[0] and "C compiler" in str(choice)


def test_a_wrong_kernel_is_found_even_by_a_first_call_on_zeros(device, monkeypatch):
    from bitlathe.kernels.gpu.linear import Linear

    def wrong_for_int8(self, work):
        fused(self, work._replace(x=-work.x) if self.operand == torch.int8 else work)

    fused, (layer, x) = Linear._fused, linear(device)
    monkeypatch.setattr(Linear, "_fused", wrong_for_int8)
    choice, (warning,) = run(layer, torch.zeros_like(x))
    assert choice.kernel == "linear.fp16.cuda"
    assert "disagreed" in warning and "disagreed" in choice.rejected["linear.int8.cuda"]
    assert run(layer, x) == (choice, [])


def test_only_the_row_counts_that_do_not_fit_step_aside(device, monkeypatch):
    from triton.runtime.errors import OutOfResources

    from bitlathe.kernels.gpu.linear import Linear

    def too_large_for_int8(self, work):
        if self.operand == torch.int8 and len(work.out) > 32:
            raise OutOfResources(327_712, 232_448, "shared memory")
        fused(self, work)

    fused, (layer, x) = Linear._fused, linear(device, rows=33)
    monkeypatch.setattr(Linear, "_fused", too_large_for_int8)
    choice, (warning,) = run(layer, x)
    assert choice.kernel == "linear.fp16.cuda" and "shared memory" in warning
    assert run(layer, x[:20])[0].kernel == "linear.int8.cuda"


def test_the_older_of_two_cards_takes_its_own_kernel_without_a_warning(device, monkeypatch):
    layer = bl.quantize(torch.nn.Linear(32, 16), bl.Scheme("fp8", matmul="fp8")).to(device)
    monkeypatch.setattr(cuda, "capability", lambda: cuda.HOPPER)
    monkeypatch.setattr(cuda, "capability_of", lambda _: cuda.AMPERE)
    choice, caught = run(layer, torch.randn(2, 32, device=device))
    assert (choice.kernel, caught) == ("linear.fp16.cuda", [])
    assert "is 8.0; needs 9.0" in choice.rejected["linear.fp8.cuda"]


def test_each_card_gets_the_tiles_of_its_own_generation(monkeypatch):
    pytest.importorskip("triton")
    from bitlathe.kernels.gpu import tiling

    cards = [cuda.AMPERE, cuda.HOPPER, (12, 0)]
    monkeypatch.setattr(cuda, "capability_of", lambda device: cards[device.index])
    monkeypatch.setattr(tiling, "is_hopper", tiling.is_hopper.__wrapped__)
    tiles = [tiling.staged_tile(torch.int8, torch.device("cuda", index)) for index in range(3)]
    assert [tile.rows for tile in tiles] == [128, 256, 128]
