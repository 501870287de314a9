"""Tracing is invisible to the rest of the process, and stops cleanly for Ctrl-C."""

import copy
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

import bitlathe as bl
from bitlathe.graph import interrupts
from bitlathe.graph.direct import DirectCall
from bitlathe.graph.recorder import Recorder
from graph.test_transformers import bert
from support.plans import planned
from tiny_models import TOKENS, error, mlp


class OfTheUser(torch.nn.Sequential):
    pass


MODELS = {"direct": (bert, TOKENS), "dynamo": (lambda: OfTheUser(mlp()).eval(), torch.ones(3, 64))}


@pytest.fixture(autouse=True)
def _interruptible():
    """A job in the background starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def amid_tracing(monkeypatch, act):
    """Have each trace call `act` as it records its third operator."""
    record = Recorder._record

    def recording(self, *args):
        record(self, *args)
        if len(self.calls) == 3:
            act()

    monkeypatch.setattr(Recorder, "_record", recording)


@pytest.mark.parametrize("tracer", MODELS)
def test_other_threads_neither_see_a_trace_nor_spoil_it(tracer, monkeypatch):
    (make, x), served, seen = MODELS[tracer], bert(), []

    @torch.no_grad()
    def serve():
        random.random()
        states = served(TOKENS, output_hidden_states=True).hidden_states
        return torch.compiler.is_compiling(), torch.stack(states)

    with ThreadPoolExecutor(1) as other:
        amid_tracing(monkeypatch, lambda: seen.append(other.submit(serve).result()))
        counters.clear()
        planned(bl.compile(bl.quantize(make())), x)
    assert seen and counters["stats"]["unique_graphs"] == (tracer == "dynamo")
    for is_compiling, states in seen:
        assert is_compiling is False and torch.equal(states, serve()[1])


def test_a_model_that_draws_pythons_random_numbers_is_not_frozen(monkeypatch):
    from transformers.models.bert import modeling_bert

    names = {"__name__": modeling_bert.__name__, "random": random}
    exec("def forward(self, states): return states[:, 0] * random.random()", names)
    monkeypatch.setattr(modeling_bert.BertPooler, "forward", names["forward"])
    call = DirectCall(bert(), [], lambda _: "left to Dynamo", 1, generates=False)
    assert call(TOKENS) == "left to Dynamo"


def test_fake_tensors_stay_out_of_what_transformers_remembers(monkeypatch):
    table = transformers.pytorch_utils.compile_compatible_method_lru_cache()(torch.ones)
    amid_tracing(monkeypatch, lambda: table(3))
    planned(bl.compile(bl.quantize(bert())), TOKENS)
    assert type(table(3)) is torch.Tensor


@pytest.mark.parametrize("tracer", MODELS)
def test_ctrl_c_waits_for_a_safe_point(tracer, monkeypatch):
    (make, x), steps = MODELS[tracer], []
    eager, handler = bl.quantize(make()), signal.getsignal(signal.SIGINT)
    model = bl.compile(copy.deepcopy(eager))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        amid_tracing(patch, lambda: steps.append(signal.raise_signal(signal.SIGINT)))
        model(x)
    assert len(steps) == 1 and signal.getsignal(signal.SIGINT) is handler
    assert type(torch.ones(1)) is torch.Tensor
    assert error(planned(model, x)[0], eager(x)[0]) < 1e-2


def test_a_second_ctrl_c_does_not_wait():
    with interrupts.held():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
