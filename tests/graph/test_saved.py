"""A graph that one process has traced serves the next, and only for what it was traced on."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import masking_utils

import bitlathe as bl
from bitlathe.dispatch import best_target
from bitlathe.graph.saved import encoding, keys, store
from bitlathe.graph.snapshots import Snapshot
from bitlathe.jit.quotas import PLANS
from graph.test_transformers import bert
from integrations.test_architectures import answer, tiny_model
from support.plans import planned, thorough
from tiny_models import TOKENS, error


def fresh(model):
    return bl.compile(copy.deepcopy(model))


def test_a_saved_graph_serves_other_weights_and_sizes(saving):
    first, other = (bl.quantize(bert(seed), bl.Scheme("int8", matmul="int16")) for seed in (0, 1))
    expected = planned(fresh(first), TOKENS)[0]
    assert torch.equal(planned(fresh(first), TOKENS)[0], expected)
    model, ids = fresh(other), TOKENS[:, 1:]
    assert error(planned(model, ids)[0], other(ids)[0]) < 1e-3
    assert len(saving) == 1
    assert bl.explain(fresh(first), TOKENS) == bl.explain(model, TOKENS)
    assert 0 < PLANS.used_bytes() < 50_000


def test_a_model_of_diffusers_is_saved_too_unless_it_is_given_a_bare_number(saving):
    diffusers = pytest.importorskip("diffusers")
    layer = diffusers.models.embeddings.Timesteps(8, False, 0)
    model, steps = torch.nn.Sequential(layer, torch.nn.Linear(8, 8)).eval(), torch.arange(3)
    for _ in range(2):
        assert error(planned(fresh(model), steps), model(steps)) < 1e-5
    assert len(saving) == 1
    loss, arguments = torch.nn.GaussianNLLLoss().eval(), (torch.ones(4), torch.zeros(4), 3.0)
    assert error(planned(fresh(loss), *arguments), loss(*arguments)) < 1e-5
    assert len(saving) == 1


def test_the_order_in_which_diffusers_lists_its_defaults_does_not_count():
    model = pytest.importorskip("diffusers").VQModel(block_out_channels=[4], norm_num_groups=1)
    before = Snapshot(model, [])
    model.config["_use_default_values"].reverse()  # it comes from a set of strings
    assert before.objection is None and Snapshot(model, []).kind == before.kind


def test_a_copy_of_a_checkpoint_finds_the_same_graph(saving, tmp_path):
    for name in "ab":
        bert().save_pretrained(tmp_path / name)
        planned(bl.compile(type(bert()).from_pretrained(tmp_path / name)), TOKENS)
    assert len(saving) == 1


def test_whatever_changes_the_graph_is_traced_anew(saving, monkeypatch, tmp_path):
    model = bert()
    planned(fresh(model), TOKENS)
    (entry,) = tmp_path.glob("*.plan")
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    for _ in range(2):  # the first mends it
        assert error(planned(fresh(model), TOKENS)[0], model(TOKENS)[0]) < 1e-5
    assert len(saving) == 2

    model.embeddings.LayerNorm.eps = 3.0
    assert error(planned(fresh(model), TOKENS)[0], model(TOKENS)[0]) < 1e-5
    assert len(saving) == 3

    original = masking_utils.sdpa_mask
    monkeypatch.setattr(masking_utils, "sdpa_mask", lambda *a, **k: original(*a, **k))
    planned(fresh(model), TOKENS)  # a patch of the user's: nothing is read, and nothing saved
    assert len(saving) == 4 and len([*tmp_path.glob("*.plan")]) == 2


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (torch, "relu", torch.tanh),
        (torch.nn.functional, "logsigmoid", torch.tanh),
        (torch.Tensor, "flatten", lambda x, *_: -x.reshape(-1)),
        (torch.nn.InstanceNorm1d.__base__, "_apply_instance_norm", lambda _, x: x),
        (torch.nn.Flatten, "start_dim", 1),
    ],
)
def test_a_patch_of_torch_is_not_given_a_graph_without_it(saving, monkeypatch, owner, name, patch):
    layers = torch.nn.InstanceNorm1d(2), torch.nn.ReLU(), torch.nn.LogSigmoid(), torch.nn.Flatten()
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(3, 2, 8)
    del model[3].start_dim
    monkeypatch.setattr(torch.nn.Flatten, "start_dim", 0, raising=False)
    planned(fresh(model), x)
    monkeypatch.setattr(owner, name, patch)
    torch.testing.assert_close(planned(fresh(model), x), model(x))
    assert len(saving) == 2


def test_a_method_of_another_module_is_traced_with_its_attributes(saving):
    layer, x = torch.nn.TransformerEncoderLayer(8, 1, 8).eval(), torch.randn(3, 8)
    layer.activation = (activation := torch.nn.LeakyReLU()).forward
    model = bl.compile(layer)
    before, activation.negative_slope = planned(model, x), 0.9
    assert error(planned(model, x), before) > 0.01
    assert len(saving) == 2


def test_nothing_is_saved_of_a_file_that_was_edited_after_its_import(saving, monkeypatch):
    monkeypatch.setattr(keys, "STARTED", 0)
    planned(fresh(torch.nn.ReLU()), torch.ones(3))
    assert len(saving) == 1 and not PLANS.used_bytes()


def test_the_least_recently_used_go_first(saving, monkeypatch, tmp_path):
    monkeypatch.setenv("BITLATHE_PLAN_CACHE_MB", "1")
    for age, key in enumerate("abc"):
        store.write(key, os.urandom(350_000).hex())
        os.utime(tmp_path / f"{key}.plan", (age, age))
        assert store.read("a")
    assert [key for key in "abc" if store.read(key)] == ["a", "c"]


@pytest.mark.parametrize(
    "entries",
    [
        ["subprocess", "Popen", ["class", 0, 1], "true", ["record", 2, 3]],
        ["os", "system", ["class", 0, 1]],
        ["sympy", "Abs", ["class", 0, 1], "exit()", ["formula", 2, 3]],
        ["exit()", ["dict"], ["symbol", 0, 1]],
    ],
)
def test_an_entry_can_name_nothing_but_records_and_sizes(entries):
    with pytest.raises((ValueError, encoding.UnsavableError)):
        encoding.decoded(json.dumps(entries))


@pytest.mark.filterwarnings("ignore:.*stayed float")
@pytest.mark.parametrize(
    ("loader", "kind"),
    [
        ("AutoModelForSeq2SeqLM", "t5"),
        pytest.param("AutoModel", "clip", marks=thorough),
        pytest.param("AutoModelForCausalLM", "mixtral", marks=thorough),
    ],
)
def test_architectures(loader, kind, saving):
    model = bl.quantize(tiny_model(loader, kind))
    expected, count = planned(answer, fresh(model)), len(saving)
    assert torch.equal(planned(answer, second := fresh(model)), expected)
    with bl.limit_isa(best_target().name):  # it is lowered again, from the graph as recorded
        assert torch.equal(planned(answer, second), expected)
    assert len(saving) == count


PROGRAM = """
import sys, torch, bitlathe as bl
from bitlathe.graph import traced
from tiny_models import TOKENS, causal_model
if sys.argv[1] == "second":
    traced.trace = None
model = bl.compile(causal_model())
choices = bl.explain(lambda: print(model.generate(TOKENS[:1], max_new_tokens=4).tolist()))
assert {choice.kernel for choice in choices if choice.op == "plan"} == {"plan.native"}, choices
"""


@thorough
def test_a_second_process_generates_without_tracing(saving):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    first, second = (
        subprocess.check_output([sys.executable, "-c", PROGRAM, run], env=environment)
        for run in ("first", "second")
    )
    assert first == second
