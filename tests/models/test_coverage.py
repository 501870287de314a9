"""Layers that are not a plain `nn.Linear` called in the plain way."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import bitlathe as bl
from tiny_models import TOKENS, causal_model, error, mlp, operators, same_state

X = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0))


def check(model, run):
    """Every weight is quantized, none is decoded whole, and the answer is close."""
    reference = copy.deepcopy(model)
    bl.quantize(model)
    assert all(row.scheme for row in bl.report(model))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert 0 < error(run(model), run(reference)) < 0.03
            assert "dequantize" not in operators(run, model)


@pytest.mark.parametrize("batch_first", [True, False])
def test_transformer_layers(batch_first):
    check(nn.TransformerEncoderLayer(64, 2, 128, batch_first=batch_first).eval(), lambda m: m(X))
    decoder = nn.TransformerDecoderLayer(64, 2, 128, batch_first=batch_first, bias=False).eval()
    check(decoder, lambda model: model(X, X.flip(0)))


def test_an_encoder_with_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True), 2)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        bl.quantize(copy.deepcopy(encoder).eval(), layers={"layers.0": None})(X, None, padding)
    check(encoder.eval(), lambda model: model(X, src_key_padding_mask=padding)[~padding])


def test_attention_with_every_arrangement_of_inputs():
    check(nn.MultiheadAttention(64, 4, batch_first=True).eval(), lambda m: m(X, X + 1, X + 2)[0])
    check(nn.MultiheadAttention(64, 4).eval(), lambda model: model(X[0], X[0], X[0])[0])
    narrow = nn.MultiheadAttention(64, 4, kdim=32, vdim=64).eval()
    check(narrow, lambda model: model(X, X[..., :32], X)[0])


def test_gradients_flow_through_attention():
    model, x = nn.MultiheadAttention(64, 4), X.clone().requires_grad_()
    expected = torch.autograd.grad(model(x, x, x)[0].square().sum(), x)[0]
    actual = torch.autograd.grad(bl.quantize(model)(x, x, x)[0].square().sum(), x)[0]
    assert error(actual, expected) < 0.03


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * functional.linear(x, self.weight, self.bias)


def test_a_subclass_keeps_its_class_and_code():
    model = nn.Sequential(Scaled(64, 32))
    check(model, lambda model: model(X))
    assert type(model[0]) is Scaled
    assert model.state_dict()["0.weight"].dtype == torch.uint8


def test_hooks_and_attributes_survive():
    model = mlp()
    model[0].register_forward_pre_hook(lambda _, args: args[0].flip(-1))
    handle = model[3].register_forward_hook(lambda _, args, y: y + 100)
    model[0].label = "first"
    check(model, lambda model: model(X))
    handle.remove()
    assert model(X).max() < 50
    assert model[0].label == "first"


def test_a_shared_layer_is_converted_once():
    layer = nn.Linear(64, 64)
    model = nn.Sequential(layer, nn.Tanh(), layer)
    check(model, lambda model: model(X))
    assert model[0] is model[2]
    assert len(bl.report(model)) == 1


def test_an_embedding_bag():
    check(nn.Sequential(nn.EmbeddingBag(100, 64)), lambda model: model(TOKENS))


def pruned(layer):
    prune.l1_unstructured(layer, "weight", 0.5)
    return layer


def with_a_parametrized_bias(layer):
    nn.utils.parametrize.register_parametrization(layer, "bias", nn.Tanh())
    return parametrizations.weight_norm(layer)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        pruned,
        with_a_parametrized_bias,
    ],
)
def test_a_computed_weight_is_quantized_at_its_value(wrap, tmp_path):
    def make():
        return nn.Sequential(wrap(nn.Linear(64, 32))).eval()

    model = make()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5)
        expected = model(X)
    twin = copy.deepcopy(model)
    assert 0 < error(bl.quantize(model)(X), expected) < 0.02
    assert operators(model, X) == ["linear"]
    assert torch.equal(twin(X), expected)
    model.load_state_dict(model.state_dict())
    bl.save(model, tmp_path)
    assert same_state(bl.load(tmp_path, model=make()), model)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_experts(implementation):
    model = causal_model("mixtral", experts_implementation=implementation)
    experts = model.model.layers[0].mlp.experts
    chosen = torch.tensor([[0, 7], [7, 2], [1, 0], [2, 7], [0, 1]])
    check(experts, lambda experts: experts(X[0], chosen, torch.full((5, 2), 0.5)))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(2, 96, 64))

    def forward(self, x):
        return torch.bmm(x, self.up.mT) + sum(x @ matrix.T for matrix in self.up)


def test_experts_of_ones_own():
    check(Experts(), lambda model: model(X))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_part_stays_float_and_the_report_says_why():
    model = nn.Sequential(nn.Linear(64, 64), torch.jit.script(nn.Linear(64, 32)))
    expected = model(X)
    ours, scripted = bl.report(bl.quantize(model))
    assert ours.scheme
    assert "TorchScript" in scripted.reason
    assert 0 < error(model(X), expected) < 0.03
