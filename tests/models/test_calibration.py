"""Quantizing with calibration batches, a size budget or an error threshold."""

import copy

import pytest
import torch
from torch import nn

import bitlathe as bl
from bitlathe.fit.inputs import Inputs
from bitlathe.models import calibration
from tiny_models import TiedModel, causal_model, error, formats, mlp, same_state


@pytest.fixture(autouse=True)
def _compile_nothing():
    with bl.limit_isa("reference"):
        yield


def correlated(*shape):
    """Rows that lie close to a few directions, as real activations do."""
    directions = torch.randn(6, shape[-1], generator=torch.Generator().manual_seed(1))
    return torch.randn(*shape[:-1], 6) @ directions + 0.05 * torch.randn(shape)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.MultiheadAttention(64, 2, batch_first=True)

    def forward(self, x):
        return self.inner(x, x, x, need_weights=False)[0]


class Backwards(nn.Module):
    """Multiplies with the weight on the left."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(64, 32)

    def forward(self, x):
        return self.inner.weight @ x.flatten(0, 1).T


@pytest.mark.parametrize("build", [mlp, lambda: nn.Linear(64, 32), Attention, Backwards])
def test_calibration_lowers_the_error_on_unseen_inputs(build):
    model, scheme = build().eval(), bl.Scheme("int4", matmul="dequantize")
    x, batches = correlated(4, 20, 64), (correlated(4, 20, 64) for _ in range(4))
    plain = bl.quantize(copy.deepcopy(model), scheme)
    calibrated = bl.quantize(copy.deepcopy(model), scheme, calibration=batches)
    assert error(calibrated(x), model(x)) < 0.5 * error(plain(x), model(x))


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
@pytest.mark.filterwarnings("error")
def test_every_layer_of_a_language_model_is_reached(kind):
    model, tokens = causal_model(kind, num_hidden_layers=2), torch.randint(3, 9, (4, 48))
    plain = bl.quantize(copy.deepcopy(model), "int3")
    calibrated = bl.quantize(copy.deepcopy(model), "int3", calibration=[{"input_ids": tokens}])
    expected = model(tokens).logits
    assert error(calibrated(tokens).logits, expected) < 0.7 * error(plain(tokens).logits, expected)


def test_blocks_and_kinds_of_batch_change_nothing(monkeypatch):
    x, runs = correlated(50, 64), []
    whole = bl.quantize(mlp(), "int4", calibration=[x])
    monkeypatch.setattr(calibration, "_SMALLEST_ALLOWANCE", 0)
    for batches in (x, [(x,)], [[x]], [{"input": x}, x[:0]]):
        assert same_state(bl.quantize(mlp(), "int4", calibration=batches), whole)
    model = nn.Sequential(nn.Linear(64, 64), Backwards())  # of two classes, so it is no stack
    model[0].register_forward_pre_hook(lambda *_: runs.append("start"))
    model.register_forward_hook(lambda *_: runs.append("end"))
    bl.quantize(model, "int4", calibration=[x[None]])
    assert runs == ["start", "end", "start"]


class Residual(nn.Module):
    """Its blocks write to their inputs, and `between` says what happens from one to the next."""

    def __init__(self, between=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.between = between
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(inplace=True), nn.Linear(64, 64), nn.Linear(64, 64))
            for _ in range(3)
        )

    def forward(self, x):
        x = x.clone()
        for block in self.blocks:
            x = self.between(block(x))
        return x


def test_a_layer_makes_up_for_the_errors_of_those_before_it():
    x, batches = correlated(200, 64), [correlated(300, 64), correlated(300, 64)]
    scheme, runs = bl.Scheme("int8", matmul="dequantize"), []
    coarse = {"blocks.0.1": bl.Scheme("int2", matmul="dequantize")}

    def error_of(model):
        model.register_forward_pre_hook(lambda *_: runs.append(model))
        bl.quantize(model, scheme, layers=coarse, calibration=batches)
        return runs.count(model), error(model(x), Residual()(x))

    (stacked_runs, stacked), (_, apart) = error_of(Residual()), error_of(Residual(torch.clone))
    assert stacked_runs == len(batches)  # after that, only its blocks run
    assert stacked < 0.8 * apart


@pytest.mark.parametrize(("norm_first", "expected"), [(True, 2), (False, 0)])
def test_a_layer_that_adds_to_the_residual_stream_corrects_it(norm_first, expected, monkeypatch):
    shortfalls, corrected = [], Inputs.corrected

    def watched(inputs, *arguments):
        shortfalls.append(inputs.shortfall)
        return corrected(inputs, *arguments)

    monkeypatch.setattr(Inputs, "corrected", watched)
    block = nn.TransformerEncoderLayer(64, 2, 96, norm_first=norm_first)
    model = nn.Sequential(block, copy.deepcopy(block))
    bl.quantize(model, "int4", calibration=[correlated(20, 3, 64), correlated(9, 2, 64)])
    assert sum(each is not None and bool(each.any()) for each in shortfalls) == expected


@pytest.mark.parametrize("between", [lambda x: x, lambda x: x * 3, lambda x: x.mul_(3)])
def test_blocks_get_the_inputs_that_the_model_gives_them(between):
    model, x, seen = Residual(between), torch.randn(20, 64), []
    last = model.blocks[2][2]
    with last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach())):
        model(x)
    bl.quantize(model, bl.Scheme(static=True), calibration=[x])
    assert last.weight._qweight._input_range == pytest.approx(list(map(float, seen[0].aminmax())))


def test_calibration_leaves_modes_statistics_and_gradients_alone():
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 64))
    model[2].eval()
    bl.quantize(model, calibration=[torch.randn(9, 64)], budget="9kB")
    assert [layer.training for layer in model] == [True, True, False, True]
    assert not model[1].running_mean.any()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"calibration": []}, "empty"),
        ({"calibration": iter([torch.zeros(0, 64)])}, "empty"),
        ({"calibration": "notes.txt"}, "list of batches"),
        ({"calibration": ["some text"]}, "a calibration batch is"),
        ({"calibration": [torch.full((2, 64), torch.nan)]}, "cannot calibrate 0: .*NaN"),
        ({"calibration": [torch.zeros(2, 63)]}, "shapes"),
        ({"scheme": bl.Scheme(static=True)}, "needs calibration"),
        ({"budget": 100}, "does not fit"),
        ({"budget": "lots"}, "80MB"),
        ({"budget": -5}, "80MB"),
        ({"max_error": 5}, "fraction"),
        ({"budget": "1MB", "max_error": 0.1}, "not both"),
    ],
)
def test_a_refusal_changes_nothing(options, complaint):
    model = mlp()
    with pytest.raises((ValueError, TypeError, RuntimeError), match=complaint):
        bl.quantize(model, **options)
    assert same_state(model, mlp())


def test_static_ranges_are_recorded_and_saved_but_not_for_tables(tmp_path):
    model, tokens = TiedModel(), torch.arange(100)
    seen = tuple(map(float, model.table.weight.detach().aminmax()))
    bl.save(bl.quantize(model, bl.Scheme(static=True), calibration=[tokens]), tmp_path)
    loaded = bl.load(tmp_path, model=TiedModel())
    assert loaded.body.weight._qweight._input_range == seen
    assert loaded.table.weight._qweight._input_range is None


def test_a_layer_that_never_runs_is_named():
    model = Backwards()
    model.spare = nn.Linear(64, 64)
    with pytest.warns(UserWarning, match="no inputs for spare"):
        bl.quantize(model, calibration=[torch.randn(2, 3, 64)])
    assert formats(model)["spare"] == "int8"


@pytest.mark.parametrize("budget", [30_000, "40 kB", "0.05MB"])
def test_a_budget_is_used_and_not_exceeded(budget, tmp_path):
    limit = {"40 kB": 40_000, "0.05MB": 50_000}.get(budget, budget)
    model = bl.quantize(causal_model(), budget=budget, layers={"*.v_proj": "nf4"})
    bl.save(model, tmp_path)
    assert 0.85 * limit < (tmp_path / "model.safetensors").stat().st_size <= limit
    assert formats(model)["model.layers.0.self_attn.v_proj"] == "nf4"


class Branches(nn.Module):
    def __init__(self, gains):
        super().__init__()
        self.gains, self.layers = gains, nn.ModuleList(nn.Linear(128, 128) for _ in gains)

    def forward(self, x):
        return sum(gain * layer(x) for gain, layer in zip(self.gains, self.layers, strict=True))


@pytest.mark.parametrize("gains", [(1, 30), (30, 1)])
def test_a_calibrated_budget_goes_where_the_output_needs_it(gains):
    model = bl.quantize(Branches(gains), budget=26_000, calibration=[torch.randn(300, 128)])
    assert [row.scheme.weights for row in bl.report(model)] == [
        "int8" if gain > 1 else "int2" for gain in gains
    ]


def test_each_weight_gets_the_narrowest_width_under_a_threshold():
    def model():
        layers = mlp()
        layers[3].weight.data = torch.randn(32, 96).sign()
        return layers

    report = bl.report(bl.quantize(model(), max_error=0.04))
    assert [row.scheme.weights for row in report] == ["int5", "int2"]
    assert all(row.error <= 0.04 for row in report)
    assert formats(bl.quantize(model(), "int4", max_error=0.04)) == {"0": "int5", "3": "int4"}
    with pytest.warns(UserWarning, match="even at 8 bits"):
        assert formats(bl.quantize(model(), max_error=1e-4))["0"] == "float32"


def test_a_loader_with_labels_gets_a_hint():
    with pytest.raises(TypeError, match="no labels"):
        bl.quantize(nn.Linear(8, 8), calibration=[(torch.ones(2, 8), torch.zeros(2))])
