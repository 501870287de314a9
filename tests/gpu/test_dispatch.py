import subprocess
import sys

import pytest
import torch

import bitlathe as bl
from bitlathe.dispatch import cuda
from bitlathe.formats.scheme import weight_format
from bitlathe.kernels.problems.linear import MANY_ROWS, LinearProblem
from bitlathe.kernels.tables.linear import LINEAR, settle_route

pytestmark = pytest.mark.gpu


@pytest.fixture
def choose(monkeypatch):
    pytest.importorskip("triton")

    def choose(capability, scheme, dtype=torch.bfloat16):
        monkeypatch.setattr(cuda, "capability", lambda: capability)
        format = weight_format(scheme)
        route = settle_route(scheme.matmul, format, "cuda")
        return LINEAR._build_best(LinearProblem(format, route, dtype, "cuda", MANY_ROWS))[0]

    return choose


def test_an_older_card_gets_the_next_kernel_and_is_told_why(choose):
    choice = choose((8, 6), bl.Scheme("fp8", matmul="fp8"))
    assert choice.kernel == "linear.fp16.cuda"
    assert "is 8.6; needs 8.9" in choice.rejected["linear.fp8_tensor_wise.cuda"]
    choice = choose((7, 5), bl.Scheme())
    assert choice.target == "reference"
    assert "compute capability is 7.5; needs 8.0" in str(choice)


def test_what_else_leaves_the_reference(choose, monkeypatch):
    assert choose(cuda.HOPPER, bl.Scheme()).target == "cuda"
    assert choose(cuda.HOPPER, bl.Scheme(), torch.float64).target == "reference"
    assert "needs an NVIDIA card" in str(choose(None, bl.Scheme()))
    with bl.limit_isa("reference"):
        assert choose(cuda.HOPPER, bl.Scheme()).target == "reference"
    monkeypatch.setattr(cuda, "find_spec", lambda _: None)
    assert "Triton is not installed" in str(choose(cuda.HOPPER, bl.Scheme()))


def test_importing_bitlathe_does_not_import_triton():
    subprocess.run(
        [sys.executable, "-c", "import sys, bitlathe; assert 'triton' not in sys.modules"],
        check=True,
    )
