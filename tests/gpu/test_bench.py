import pytest
import torch
from typer.testing import CliRunner

from bitlathe.bench.suites import gpu
from bitlathe.cli import app

pytestmark = pytest.mark.gpu


def bench():
    return CliRunner().invoke(app, ["bench", "--device", "cuda", "--patience", "0"])


@pytest.fixture
def small_suite(device, monkeypatch):
    bars = [bar._replace(shape=(min(bar.shape[0], 3), 32, 16)) for bar in gpu.BARS]
    settings = {"BARS": bars, "CHECKED_SHAPE": (32, 16), "CHECKED_ROWS": [2], "_CALLS": 1}
    if device == "cpu":
        settings |= {"DEVICE": "cpu", "_card": lambda: "no card", "_recorded": lambda work: work}
        settings["median_seconds"] = lambda works, _: dict.fromkeys(works, 1.0)
    for name, value in settings.items():
        monkeypatch.setattr(gpu, name, value)


def test_a_row_for_each_check_and_bar(small_suite):
    result = bench()
    assert result.exit_code == 0, result.output
    for expected in ("embedding", "convolution", "elementwise", "bar", "2.50"):
        assert expected in result.stdout
    assert result.stdout.count("x 32 to 16") == len(gpu.BARS)


def test_a_wrong_kernel_fails_the_command(small_suite, monkeypatch):
    monkeypatch.setattr(gpu, "_error", lambda _: 0.5)
    result = bench()
    assert result.exit_code == 1
    assert "kernels are wrong" in result.stderr


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = bench()
    assert result.exit_code == 1
    assert "needs an NVIDIA GPU" in result.stderr
