import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bitlathe as bl
from bitlathe.jit import cache, compiler, fingerprints
from bitlathe.jit.compiler import Module
from bitlathe.jit.fingerprints import fingerprint
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu.repack import Repack

LAYER = """
import sys, torch, bitlathe as bl
torch.manual_seed(0)
for shape in sys.argv[1:]:
    rows, columns, outputs = map(int, shape.split("x"))
    weight = bl.QWeight.from_float(torch.randn(outputs, columns), bl.Scheme(hadamard=False))
    print(bl.ops.linear(torch.randn(rows, columns), weight).sum().item())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BITLATHE_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def start(*shapes):
    source = str(Path(bl.__file__).parents[1])
    environment = {**os.environ, "BITLATHE_VERBOSE": "1", "PYTHONPATH": source}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", LAYER, *shapes], env=environment, **pipes)


def test_processes_share_a_cache_and_mend_it(folder):
    racing = [process.communicate() for process in [start("9x70x20") for _ in range(4)]]
    (answer,) = {out for out, _ in racing}
    assert float(answer)
    assert {entry.suffix for entry in folder.iterdir()} == {".kernel", ".alias"}

    largest = max(folder.iterdir(), key=lambda entry: entry.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
    out, log = start("9x70x20").communicate()
    assert out == answer
    assert log.count("bitlathe: compiled") == 1

    out, log = start("9x70x20", "1x5x300", "100x1000x1").communicate()
    assert len(out.split()) == 3
    assert "bitlathe: compiled" not in log


def test_a_known_kernel_is_not_generated_again(folder, monkeypatch):
    generated, generate, target = [], Module.generate, TARGETS["portable"]
    monkeypatch.setattr(Module, "generate", lambda *a: generated.append(a) or generate(*a))

    def address(bits):  # under a name that no other test has loaded
        return compiler.addresses_of(target, {"known": Repack(bits).generate})["known"]

    assert address(1) and address(1) and len(generated) == 1
    assert address(2) and len(generated) == 2
    monkeypatch.setattr(fingerprints, "SOURCE_DIGEST", "another")
    assert address(1) and len(generated) == 3
    assert len(list(folder.glob("*.kernel"))) == 2


def test_only_plain_data_and_our_own_code_have_a_fingerprint():
    assert len({fingerprint(x) for x in (1, 1.0, True, "1", (1,), [1], Repack(1), Repack(2))}) == 8
    changed = replace(TARGETS["portable"], tuning=("x",))
    for opaque in (lambda v: None, start, object(), {1}, changed, Repack(np.int64(1))):
        assert fingerprint([opaque]) is None


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.write("one", b"code")
    assert cache.read("one") == b"code"
    (folder / "one.kernel").rename(folder / "two.kernel")
    assert cache.read("two") is None


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file, which stops root too")
    assert Module.generate(TARGETS["portable"], {"uncached": lambda v: None}).load()["uncached"]


def test_another_processor_has_other_entries(folder, monkeypatch):
    monkeypatch.setattr(compiler, "_loaded", {})
    portable = TARGETS["portable"]
    richer = replace(portable, features=compiler.host.best_target().features)
    for target in (portable, richer):
        Module.generate(target, {"same_text": lambda v: None}).load()
    assert len(list(folder.iterdir())) == 2
