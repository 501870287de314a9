"""Where memory may not be made executable, as under systemd's MemoryDenyWriteExecute."""

import subprocess
import sys

import pytest

UNSUPPORTED = 77
PROGRAM = f"""
import ctypes, sys, torch, bitlathe as bl

torch.set_grad_enabled(False)
early, x = bl.quantize(torch.nn.Linear(64, 64)), torch.randn(4, 64)
before = early(x)
PR_SET_MDWE = 65
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (1, 0, 0, 0))):
    sys.exit({UNSUPPORTED})
assert torch.equal(early(x), before)

layer = torch.nn.Linear(64, 64)
late = bl.quantize(layer, "int5")
torch.testing.assert_close(late(x), layer(x), rtol=0, atol=0.1)
choices = bl.explain(lambda: (late(x), bl.QType("qint8", 0.1).quantize(x), bl.blas.dot(x, x)))
assert {{choice.target for choice in choices}} == {{"reference"}}, choices
print(choices)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the test forbids it in Linux's way")
def test_one_warning_and_the_reference_kernels():
    child = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    if child.returncode == UNSUPPORTED:
        pytest.skip("needs Linux 6.3")
    assert child.returncode == 0, child.stderr
    assert child.stderr.count("runs its slow reference kernels") == 1
    assert "make memory executable" in child.stdout
