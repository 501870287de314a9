import copy
import warnings

import pytest
import torch
from torch import nn

import bitlathe as bl
from tiny_models import TOKENS, TiedModel, error, formats, mlp, same_state


@pytest.mark.parametrize(("scheme", "bound"), [("int8", 0.02), ("int4", 0.15)])
def test_a_model_is_converted_in_place_and_keeps_its_answers(scheme, bound):
    model, x = mlp(), torch.randn(5, 64)
    expected, first = model(x), model[0]
    assert bl.quantize(model, scheme) is model
    assert model[0] is first
    assert type(first) is bl.nn.Linear
    assert 0 < error(model(x), expected) < bound


@pytest.mark.parametrize("make", [lambda: nn.Linear(3, 2), lambda: nn.Embedding(3, 2)])
def test_a_bare_layer_is_always_converted_and_the_original_is_kept(make):
    layer = make()
    replacement = bl.quantize(layer).to(torch.bfloat16)
    assert type(replacement) in (bl.nn.Linear, bl.nn.Embedding)
    assert type(layer) in (nn.Linear, nn.Embedding)
    assert {parameter.dtype for parameter in layer.parameters()} == {torch.float32}
    assert layer.state_dict()["weight"].dtype == torch.float32


def test_tiny_layers_stay_float_unless_named():
    def make():
        return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))

    assert bl.report(bl.quantize(make()))[1].reason == "it is too small to gain"
    assert formats(bl.quantize(make(), layers={"1": "int8"}))["1"] == "int8"


def test_the_first_matching_pattern_wins_and_covers_what_a_module_holds():
    model = nn.ModuleDict({"a": mlp(), "b": mlp(), "c": mlp()})
    bl.quantize(model, "int4", layers={"a.0": None, "*.0": "int8", "b": None})
    assert list(formats(model).values()) == ["float32", "int4", "int8", "float32", "int8", "int4"]
    assert "`layers`" in bl.report(model)[0].reason


def test_other_parameters_are_quantized_only_by_their_own_name():
    model = mlp()
    model.extra = nn.Parameter(torch.randn(32, 64))
    assert formats(bl.quantize(model, layers={"*": "int8"}))["extra"] == "float32"
    assert formats(bl.quantize(model, layers={"extra": "int4"}))["extra"] == "int4"


def test_a_tied_weight_is_one_table_with_8_bits():
    model = TiedModel()
    expected = model(TOKENS)
    bl.quantize(model, "int4")
    assert model.head.weight is model.table.weight
    assert formats(model) == {"table": "int8", "body": "int4"}
    assert bl.report(model)[0].tied == ("head",)
    assert error(model(TOKENS), expected) < 0.1
    assert formats(bl.quantize(TiedModel(), layers={"head": "int4"}))["table"] == "int4"


def test_an_untied_head_gets_8_bits():
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64), nn.Linear(64, 100))
    assert list(formats(bl.quantize(model, "int4")).values()) == ["int8", "int4", "int8"]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"scheme": "int44"}, ValueError, "unknown scheme 'int44'"),
        ({"scheme": 8}, TypeError, "a scheme is a name"),
        ({"layers": {"body": "fp3x"}}, ValueError, "unknown scheme"),
        ({"layers": ["body"]}, TypeError, "layers must map"),
        ({"layers": {"bodi": None}}, ValueError, "'bodi' .* matches nothing.*'body'"),
        ({"layers": {"table": "int8", "head": None}}, ValueError, "share one tied weight"),
    ],
)
def test_bad_arguments_change_nothing(arguments, kind, message):
    model = TiedModel()
    before = copy.deepcopy(model)
    with pytest.raises(kind, match=message):
        bl.quantize(model, **arguments)
    assert same_state(model, before)


def test_other_mistakes_are_named():
    with pytest.raises(TypeError, match="takes a torch.nn.Module .*, not str"):
        bl.quantize("gpt2")
    with pytest.raises(ValueError, match="matches no layer to quantize"):
        bl.quantize(mlp(), layers={"1": "int8"})
    with pytest.raises(ValueError, match="meta device"):
        bl.quantize(mlp().to("meta"))
    with pytest.raises(ValueError, match="already quantized as int8"):
        bl.quantize(bl.quantize(mlp()), "int4")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_weight_is_named_and_earlier_layers_stay_float(value):
    model = mlp()
    model[3].weight.data[1, 2] = value
    with pytest.raises(ValueError, match="cannot quantize 3: .*NaN or infinity"):
        bl.quantize(model)
    assert type(model[0]) is nn.Linear


def test_quantizing_again_with_the_same_scheme_changes_nothing():
    model = bl.quantize(mlp())
    weight = model[0].weight
    assert bl.quantize(model)[0].weight is weight


def test_a_model_left_mostly_float_warns_unless_that_was_asked_for():
    model = nn.Sequential(nn.Bilinear(32, 32, 32), nn.Linear(32, 32), nn.LazyLinear(4))
    with pytest.warns(UserWarning, match="97% of the model's weights stayed float.*Bilinear"):
        bl.quantize(model)
    assert "lazy" in bl.report(model)[2].reason
    with warnings.catch_warnings(action="error"):
        bl.quantize(mlp(), layers={"0": None})


def test_progress_counts_the_layers():
    calls = []
    bl.quantize(mlp(), progress=lambda *call: calls.append(call))
    assert calls == [("0", 1, 2), ("3", 2, 2)]


def test_the_report_adds_up():
    model = TiedModel()
    floats = bl.report(model)
    weight = model.body.weight.detach().clone()
    report = bl.report(bl.quantize(model))
    assert floats.nbytes == report.float_nbytes == 4 * (100 * 64 + 64 * 64 + 64 + 64)
    assert report.nbytes == sum(row.nbytes for row in report) + 4 * (64 + 64)
    assert report[1].error == pytest.approx(error(model.body.weight.dequantize(), weight), rel=1e-3)
    assert "tied to head" in str(report)
    assert "2 of 2 weights quantized" in str(report)


def test_dequantize_gives_plain_trainable_layers_and_keeps_ties():
    model = bl.quantize(TiedModel())
    expected = model(TOKENS)
    assert bl.dequantize(model) is model
    assert (type(model.table), type(model.body)) == (nn.Embedding, nn.Linear)
    assert model.head.weight is model.table.weight
    assert type(model.body.weight) is nn.Parameter
    assert model.body.weight.requires_grad
    assert error(model(TOKENS), expected) < 0.02
    TiedModel().load_state_dict(model.state_dict())


def test_float_is_not_mistaken_for_float16():
    with pytest.raises(ValueError, match="None leaves a layer in float"):
        bl.quantize(mlp(), layers={"0": "float"})
