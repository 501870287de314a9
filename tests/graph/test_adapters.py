"""Unmerged LoRAs in plans: switching, disabling and scaling them traces nothing."""

import copy
from itertools import pairwise

import diffusers
import peft
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import bitlathe as bl
from bitlathe.graph import backend, traced
from graph.test_transformers import bert
from support.generation import same_generation
from support.plans import is_native, planned, thorough
from tiny_models import TOKENS, causal_model, error, mlp, operators

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FINE = bl.Scheme("int8", matmul="int16")  # so that rounding has little to amplify


@pytest.fixture
def traces(monkeypatch):
    """Gains an entry for each graph that either tracer records."""
    made, trace = [], traced.trace
    for tracer in (traced, backend):
        monkeypatch.setattr(tracer, "trace", lambda *given: made.append(0) or trace(*given))
    return made


def config(rank, targets, **options):
    return LoraConfig(r=rank, target_modules=targets, init_lora_weights=False, **options)


def twins(base, first, second, **options):
    eager = get_peft_model(bl.quantize(base, FINE), first).eval()
    eager.add_adapter("second", second)
    return bl.compile(copy.deepcopy(eager.eval()), **options), eager


def scale(model, factor):
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", factor)


STATES = [
    lambda model: None,
    lambda model: scale(model, -0.5),
    lambda model: model.set_adapter("second"),
    lambda model: model.base_model.set_adapter(["second", "default"]),
    lambda model: model.base_model.disable_adapter_layers(),
]


def check_states(models, run, states=STATES):
    """In each state the plans give what the eager model does, and not what they gave before."""
    last = None
    for change in states:
        for model in models:
            change(model)
        found, expected = planned(run, models[0]), run(models[1])
        assert error(found, expected) < 1e-3
        assert last is None or error(found, last) > 0.01
        last = found


def test_generation_traces_once(traces):
    options = {"task_type": "CAUSAL_LM", "lora_dropout": 0.1}
    configs = config(8, "all-linear", **options), config(3, ["v_proj", "embed_tokens"], **options)
    models = twins(causal_model(), *configs, cache="float32")
    logits = []
    for change in STATES:
        for model in models:
            change(model)
        logits.append(same_generation(models, TOKENS, 3)[0].logits[0])
    assert len(traces) == 1
    assert all(error(a, b) > 0.01 for a, b in pairwise(logits))
    choices = bl.explain(models[0].generate, TOKENS, max_new_tokens=1)
    assert is_native(choices) and "low_rank" in {choice.op for choice in choices}


def test_a_module_of_the_users_traces_once(traces):
    models, x = twins(mlp(), config(4, ["0", "3"]), config(9, ["3"])), torch.randn(20, 64)
    check_states(models, lambda model: model(x))
    assert len(traces) == 1
    with torch.enable_grad():  # nothing of the plan is left on the layers
        models[0].base_model.enable_adapter_layers()
        models[0].train()(x).sum().backward()
    assert models[0].base_model.model[0].lora_A["default"].weight.grad.any()


def test_code_that_switches_adapters_itself_is_obeyed():
    class Difference(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = bl.quantize(nn.Sequential(nn.Linear(64, 32)), FINE)

        def forward(self, x):
            adapted, scaling = self.inner(x), self.inner[0].scaling
            scaling["default"] *= 2
            doubled = self.inner(x)
            scaling["default"] /= 2
            return doubled - adapted

    eager, x = get_peft_model(Difference(), config(4, ["0"])).eval(), torch.randn(3, 64)
    assert error(planned(bl.compile(copy.deepcopy(eager)), x), eager(x)) < 1e-3


@thorough
def test_a_plan_reads_the_factors_as_training_leaves_them():
    models = twins(bert(), config(4, ["query", "dense"]), config(2, ["value"], lora_bias=True))
    mask = torch.tensor([[1] * 6, [1, 1, 0, 0, 0, 0]])

    def train(model):
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.mul_(3)

    check_states(
        models,
        lambda model: model(TOKENS, attention_mask=mask).pooler_output,
        [train, train, *STATES[1:]],
    )
    bl.compile(models[0], skip_padding=True)
    assert "padding" in operators(models[0], TOKENS, attention_mask=mask)


@thorough
def test_transformers_own_adapters_and_their_trained_copies(traces, tmp_path):
    for width, name in enumerate(("first", "second"), 1):
        options = config(4, ["q_proj"], modules_to_save=["norm"])
        model = get_peft_model(causal_model(), options)
        model.base_model.model.model.norm.weight.uniform_(0, width)
        model.save_pretrained(tmp_path / name)
    eager = bl.quantize(causal_model(), FINE)
    for name in ("first", "second"):
        eager.load_adapter(tmp_path / name, name)
    models = bl.compile(copy.deepcopy(eager)), eager
    states = [lambda model, name=name: model.set_adapter(name) for name in ("first", "second")]
    check_states(models, lambda model: model(TOKENS).logits, states)
    assert len(traces) == 1
    check_states(models, lambda model: model(TOKENS).logits, [type(eager).disable_adapters])


def test_doras_trace_once_and_follow_their_parameters(traces):
    configs = config(4, ["v_proj"], use_dora=True), config(2, ["v_proj", "o_proj"], use_dora=True)
    models = twins(causal_model(attention_bias=True), *configs)

    def train(model):
        for name, parameter in model.named_parameters():
            if "magnitude" in name or name.endswith("v_proj.base_layer.bias"):
                parameter.data.add_(0.1)

    check_states(models, lambda model: model(TOKENS).logits, [STATES[0], train, *STATES[1:]])
    assert len(traces) == 1
    assert is_native(bl.explain(models[0], TOKENS))


def test_a_diffusers_model_and_its_scale_argument(traces):
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    eager = diffusers.UNet2DConditionModel(
        block_out_channels=(32,),
        mid_block_type=None,
        layers_per_block=1,
        cross_attention_dim=32,
        **blocks,
    )
    bl.quantize(eager.eval(), FINE).add_adapter(config(4, ["to_q", "to_v", "conv1"]), "style")
    eager.add_adapter(config(2, ["to_out.0", "conv2"]), "face")
    models, options = (bl.compile(copy.deepcopy(eager.eval())), eager), {"scale": 1.0}
    inputs = torch.randn(1, 4, 4, 4), torch.tensor(5), torch.randn(1, 3, 32)
    states = [
        lambda model: model.set_adapters("style", 0.7),
        lambda model: model.set_adapters(["style", "face"], [0.2, 2.0]),
        lambda model: options.update(scale=0.3),
        lambda model: model.disable_lora(),
    ]
    check_states(models, lambda x: x(*inputs, cross_attention_kwargs=options).sample, states)
    assert len(traces) == 1
