import inspect

import pytest
import torch
from torch import nn
from torch.ao import quantization

import bitlathe as bl
from tiny_models import TOKENS, TiedModel, error, formats, mlp


def test_the_signature_is_torchs():
    ours, theirs = (
        [(name, each.default, each.kind) for name, each in inspect.signature(f).parameters.items()]
        for f in (bl.quantize_dynamic, quantization.quantize_dynamic)
    )
    assert ours == theirs


def test_a_copy_in_eval_mode_unless_inplace():
    model, x = mlp().train(), torch.randn(3, 64)
    copy = bl.quantize_dynamic(model, {nn.Linear}, dtype=torch.qint8)
    assert (type(model[0]), type(copy[0]), copy.training) == (nn.Linear, bl.nn.Linear, False)
    assert 0 < error(copy(x), model(x)) < 0.02
    assert bl.quantize_dynamic(model, inplace=True) is model
    assert type(model[0]) is bl.nn.Linear


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "float32 int8 int8"),
        ({"qconfig_spec": {"1"}}, "float32 int8 int8"),
        ({"qconfig_spec": {"1.1"}}, "float32 float32 int8"),
        ({"qconfig_spec": {nn.Embedding}, "dtype": torch.quint4x2}, "uint4 float32 float32"),
        (
            {"qconfig_spec": {"": quantization.default_dynamic_qconfig, "1.0": None}},
            "float32 float32 int8",
        ),
        ({"qconfig_spec": {nn.Linear: "int4"}}, "float32 int4 int4"),
        ({"mapping": {nn.Embedding: bl.nn.Embedding}}, "float32 float32 float32"),
    ],
)
def test_layers_are_chosen_as_in_torch_whatever_their_size(options, expected):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2)))
    assert " ".join(formats(bl.quantize_dynamic(model, **options)).values()) == expected


def test_a_tied_table_stays_float_and_such_a_model_loads_again(tmp_path):
    model = bl.quantize_dynamic(TiedModel())
    assert formats(model) == {"table": "float32", "body": "int8", "head": "int8"}
    bl.save(model, tmp_path)
    assert torch.equal(bl.load(tmp_path, model=TiedModel())(TOKENS), model(TOKENS))


def test_float16_keeps_the_precision_of_float16():
    model, x = mlp(), torch.randn(3, 64)
    halved = bl.quantize_dynamic(model, dtype=torch.float16)
    assert set(formats(halved).values()) == {"float16"}
    assert 0 < error(halved(x), model(x)) < 5e-4


def test_what_differs_from_torch_is_said():
    with pytest.raises(ValueError, match="unknown dtype 'int32'"):
        bl.quantize_dynamic(mlp(), dtype=torch.int32)
    with pytest.raises(ValueError, match="'fc', which is not a module"):
        bl.quantize_dynamic(mlp(), {"fc"})
    with pytest.raises(ValueError, match="a class of your own"):
        bl.quantize_dynamic(mlp(), mapping={nn.Linear: TiedModel})
