import ctypes
import ctypes.util
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import bitlathe as bl
from bitlathe.jit import launch, openmp
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.compiler import Module
from bitlathe.jit.launch import Program
from bitlathe.jit.targets import TARGETS
from bitlathe.jit.types import I64

ARGUMENTS = Arguments("source", "out", "count")


def reverse_and_add(v, by_share=False):
    """Reads what other threads wrote in the step before, and counts its visits to each item."""
    source, out = (ARGUMENTS.pointer(v, name, I64) for name in ("source", "out"))
    count = ARGUMENTS.integer(v, "count")
    with v.claim(count, by_share=by_share) as i:
        (out + i).store((out + i).load() + (source + (count - 1 - i)).load() + 1)


def pass_along(v):
    """Each round, every thread takes its neighbour's number from the round before."""
    rounds = ARGUMENTS.pointer(v, "out", I64)
    with v.loop(1, ARGUMENTS.integer(v, "count")) as turn:
        taken = (rounds + (turn - 1) * v.threads + (v.thread + 1) % v.threads).load()
        (rounds + turn * v.threads + v.thread).store(taken + 1)
        v.barrier()


def note_team(v):
    (ARGUMENTS.pointer(v, "out", I64) + v.thread).store(v.threads)


@pytest.fixture(scope="module")
def functions():
    generators = {each.__name__: each for each in (reverse_and_add, pass_along, note_team)}
    generators["by_share"] = partial(reverse_and_add, by_share=True)
    return Module.generate(TARGETS["portable"], generators).load()


@pytest.fixture(params=["torch", "llvm", "none"])
def runtime(request, monkeypatch):
    """Torch's own; LLVM's, as on macOS and Windows; and none at all."""
    if request.param == "llvm":
        library = sys.platform == "linux" and ctypes.util.find_library("omp")
        if not library:
            pytest.skip("LLVM's OpenMP runtime is not installed")
        monkeypatch.setenv("KMP_BLOCKTIME", "0")
        kmp = openmp.Kmp(ctypes.CDLL(library, mode=os.RTLD_DEEPBIND))
        monkeypatch.setattr(openmp, "runtime", lambda: kmp)
    if request.param == "none":
        monkeypatch.setattr(openmp, "runtime", lambda: None)


@pytest.mark.parametrize("threads", [1, 2, 5, 11])
@pytest.mark.parametrize("name", ["reverse_and_add", "by_share"])
def test_steps_run_in_order_and_claim_each_item_once(functions, runtime, name, threads):
    steps, count = 6, 10_001
    rows = torch.zeros(steps + 1, count, dtype=torch.int64)
    rows[0] = torch.arange(count)
    blocks = [
        ARGUMENTS.pack(rows[i].data_ptr(), rows[i + 1].data_ptr(), count) for i in range(steps)
    ]
    program = Program((functions[name], i * len(blocks[0])) for i in range(steps))
    program(b"".join(blocks), threads)
    assert torch.equal(rows[-1], rows[0] + steps)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_barrier_inside_a_step(functions, runtime, threads):
    rounds = torch.zeros(200, threads if openmp.runtime() else 1, dtype=torch.int64)
    Program.of(functions["pass_along"])(ARGUMENTS.pack(0, rounds.data_ptr(), 200), threads)
    assert (rounds[-1] == 199).all()


def test_the_team_is_as_large_as_torchs(functions, runtime):
    seen = torch.zeros(torch.get_num_threads() if openmp.runtime() else 1, dtype=torch.int64)
    Program.of(functions["note_team"])(ARGUMENTS.pack(0, seen.data_ptr(), 0), launch.team_size())
    assert seen.tolist() == [len(seen)] * len(seen)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_the_same_answer():
    weight, x = bl.QWeight.from_float(torch.randn(256, 512)), torch.randn(8, 512)
    expected = bl.ops.linear(x, weight).tolist()
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    child = context.Process(target=lambda: answers.put(bl.ops.linear(x, weight).tolist()))
    child.start()
    try:
        assert answers.get(timeout=60) == expected
    finally:
        child.kill()


def test_python_threads_share_no_scratch():
    weight, batches = bl.QWeight.from_float(torch.randn(256, 512)), torch.randn(64, 20, 512)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: bl.ops.linear(x, weight), batches))
    assert torch.equal(torch.stack(found), bl.ops.linear(batches, weight))
