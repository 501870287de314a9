"""SDNQ checkpoints load with the weights that they stand for."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe.cli import app
from bitlathe.formats.catalog import number_named
from bitlathe.formats.rotation import Rotation
from bitlathe.integrations.sdnq.packing import fields, flat_codes
from bitlathe.integrations.sdnq.settings import Settings
from support.sdnq_writer import packed, random_layer, write
from tiny_models import TOKENS, causal_model, error, formats, same_state

MATMUL = {"use_quantized_matmul": True, "use_quantized_matmul_conv": True}


@pytest.fixture(autouse=True)
def _compile_nothing():
    with bl.limit_isa("reference"):
        yield


@pytest.fixture
def loads(tmp_path):
    def check(layer, tensors, floats, **settings):
        write(tmp_path, {f"0.{name}": tensor for name, tensor in tensors.items()}, **settings)
        model = bl.load(tmp_path, model=nn.Sequential(layer))
        torch.testing.assert_close(model[0].weight + 0, floats, rtol=0, atol=1e-6)
        return bl.report(model)[0]

    return check


@pytest.mark.parametrize(
    ("name", "values", "stored"),
    [
        ("int4", [-8, 7, 0, 1], "F098"),
        ("int6", [-32, 31, 0, 13], "80FF60"),
        ("uint3", [1, 2, 3, 4, 5, 6, 7, 5], "E16AF3"),
        ("uint5", [1, 2, 3, 4, 5, 30, 21, 27], "C1A263E4C5"),
    ],
)
def test_published_examples_of_packing(name, values, stored):
    number, words = number_named(name), torch.tensor(list(bytes.fromhex(stored)), dtype=torch.uint8)
    assert number.decode(flat_codes(words, number)).tolist() == values


@pytest.mark.parametrize("bits", [*range(1, 8), *range(9, 16)])
def test_a_block_uses_every_bit_of_its_values_and_words_once(bits):
    layout, word = list(fields(bits)), 8 if bits < 8 else 16
    of_values = [f.value * bits + f.low + bit for f in layout for bit in range(f.width)]
    of_words = [f.word * word + f.start + bit for f in layout for bit in range(f.width)]
    assert sorted(of_values) == sorted(of_words) == list(range(len(of_words)))


@pytest.mark.parametrize(
    "name", ["int3", "uint4", "int8", "uint8", "int11", "int16", "fp6", "ufp5", "fp8", "bf16"]
)
@pytest.mark.parametrize("groups", [1, 4])
def test_linear_layers_keep_their_format(loads, name, groups):
    row = loads(
        nn.Linear(96, 40, bias=False), *random_layer((40, 96), name, groups), weights_dtype=name
    )
    assert (row.scheme.weights, row.scheme.group_size) == (
        number_named(name).name,
        24 if groups > 1 else "row",
    )


@pytest.mark.parametrize("codebook", [False, True])
def test_tables_and_filters(loads, codebook):
    for layer in nn.Embedding(20, 32), nn.Conv2d(32, 20, (3, 2), bias=False):
        stored = random_layer(layer.weight.shape, "uint2", 2, codebook=codebook)
        assert (
            loads(layer, *stored, weights_dtype="uint2", use_codebook=codebook).scheme.codebook
            == codebook
        )


def test_a_transposed_convolution(loads):
    codes, scale = (
        torch.randint(-127, 128, (32, 16, 3), dtype=torch.int8),
        torch.rand(1, 16, 3) / 100,
    )
    layer = nn.ConvTranspose1d(32, 16, 3, bias=False)
    assert loads(layer, {"weight": codes, "scale": scale}, codes * scale).scheme.weights == "int8"


@pytest.mark.parametrize("inputs", [32, 64])
@pytest.mark.parametrize(
    "scale", [torch.rand(32, 1) / 100, torch.tensor(0.01)], ids=["rows", "one"]
)
def test_weights_and_factors_stored_transposed_for_matmul(loads, inputs, scale):
    codes = torch.randint(-127, 128, (32, inputs), dtype=torch.int8)
    up, down = torch.randn(32, 3) / 9, torch.randn(3, inputs) / 9
    tensors = {"weight": codes.T, "scale": scale.t(), "svd_up": up.T, "svd_down": down.T}
    floats = Rotation(16, 4).apply(codes * scale + up @ down)
    settings = MATMUL | {"use_hadamard": True, "hadamard_group_size": 16}
    scheme = loads(nn.Linear(inputs, 32, bias=False), tensors, floats, **settings).scheme
    assert (scheme.matmul, scheme.svd_rank, scheme.hadamard) == ("auto", 3, True)


def test_quantized_scales(loads):
    codes, steps = torch.randint(16, (8, 4, 16)), torch.randint(16, (8, 4, 1))
    offsets = torch.randint(16, (8, 4, 1))
    weight, scale, zero_point = (packed(c, number_named("uint4")) for c in (codes, steps, offsets))
    second = {
        "scale_2": 1e-3,
        "scale_zero_point": 2e-3,
        "zero_point_scale": 0.01,
        "zero_point_2": -0.2,
    }
    tensors = {"weight": weight, "scale": scale, "zero_point": zero_point}
    tensors |= {name: torch.tensor(value) for name, value in second.items()}
    floats = (codes * (steps * 1e-3 + 2e-3) + (offsets * 0.01 - 0.2)).view(8, 64)
    loads(nn.Linear(64, 8, bias=False), tensors, floats, weights_dtype="uint4", scale_dtype="uint4")


def test_early_versions(loads):
    codes = torch.arange(16).repeat(2).view(2, 16)
    sizes = torch.tensor([0, 0.75, 1, 1.5, 2, 3, 4, 6])
    floats = Rotation(16, 2).apply(torch.cat([sizes, -sizes]).expand(2, 16) / 8)
    tensors = {"weight": packed(codes, number_named("fp4")), "scale": torch.full((2, 1), 1 / 8)}
    settings = {"weights_dtype": "fp4", "use_hadamard": True, "sdnq_version": "0.1.9"}
    loads(nn.Linear(16, 2, bias=False), tensors, floats, **settings)


def test_warnings(loads):
    with pytest.warns(UserWarning, match="largest weight"):
        loads(
            nn.Linear(32, 4, bias=False), *random_layer((4, 32), "uint10"), weights_dtype="uint10"
        )
    with pytest.warns(UserWarning, match="ambiguous"):
        loads(
            nn.Linear(32, 4, bias=False),
            *random_layer((4, 32), "fp4"),
            weights_dtype="fp4",
            sdnq_version="0.2.2",
        )
    tensors, floats = random_layer((4, 16, 3), "int8")
    floats = Rotation(16, 4).apply(floats.flatten(1)).view_as(floats)
    with pytest.warns(UserWarning, match="0 is loaded in float: its Hadamard rotation"):
        assert (
            loads(nn.Conv1d(16, 4, 3, bias=False), tensors, floats, use_hadamard=True).scheme
            is None
        )


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({}, "int4"),
        ({"modules_dtype_dict": {"int5": ["mlp"], "int6": ["up"]}}, "int5"),
        ({"modules_dtype_dict": {"int5": ["ml", "mlp.*"], "int6": [".blocks.1"]}}, "int6"),
        ({"modules_dtype_dict": {"int5": ["blocks.*.up"]}}, "int5"),
        ({"modules_dtype_dict": {"minimum_6bit": ["up"]}}, "int6"),
        ({"modules_dtype_dict": {"minimum_uint5": ["up"]}}, "uint5"),
        ({"modules_dtype_dict": {"minimum_3bit": ["up"]}}, "int4"),
        ({"modules_quant_config": {"down": {}, "up": {"weights_dtype": "fp8"}}}, "float8_e4m3fn"),
    ],
)
def test_settings_for_single_layers(settings, name):
    assert (
        Settings.of("blocks.1.mlp.up.weight", {"weights_dtype": "int4", **settings}).number.name
        == name
    )


@pytest.mark.parametrize(
    ("settings", "changes", "complaint"),
    [
        ({"quant_method": "sdnq_training"}, {}, "sdnq_training"),
        ({"weights_dtype": "int32"}, {}, "0.weight: .*int32"),
        ({"weights_dtype": "float8_e8m0fnu"}, {}, "float8_e8m0fnu"),
        ({"weights_dtype": "int4"}, {}, "stored as uint8"),
        ({"modules_dtype_dict": 3}, {}, "damaged"),
        ({}, {"scale": torch.ones(3, 1)}, "3 scales"),
        ({}, {"scale": torch.full((4, 1), torch.nan)}, "NaN"),
        ({}, {"weight": torch.ones(4, 16, dtype=torch.int8)}, "64 codes"),
        ({}, {"svd_up": torch.ones(4, 2)}, "damaged"),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(loads, settings, changes, complaint):
    layer, (tensors, floats) = nn.Linear(32, 4, bias=False), random_layer((4, 32), "int8")
    before = copy.deepcopy(layer)
    with pytest.raises(ValueError, match=complaint):
        loads(layer, tensors | changes, floats, **settings)
    assert same_state(layer, before)


def rewritten_as_sdnq(model, folder, marker, file="model.safetensors"):
    """Save the model with `marker` layers quantized. Returns a copy with those weights in float."""
    model.save_pretrained(folder)
    tensors, floats = load_file(folder / file), {}
    for key in [key for key in tensors if key.endswith(f"{marker}.weight")]:
        parts, floats[key] = random_layer(tensors[key].shape, "uint4", 2)
        tensors |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    assert floats
    write(folder, load_file(folder / file) | floats, file)
    expected = copy.deepcopy(type(model).from_pretrained(folder))
    settings = write(folder, tensors, file, weights_dtype="uint4") / "quantization_config.json"
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = json.loads(settings.read_text())
    (folder / "config.json").write_text(json.dumps(config))
    settings.unlink()
    return expected


def test_a_language_model_loads_from_its_folder_and_saves_as_ours(tmp_path):
    expected = rewritten_as_sdnq(causal_model(tie_word_embeddings=True), tmp_path / "in", "_proj")
    model = bl.load(tmp_path / "in")
    assert formats(model)["model.layers.0.mlp.up_proj"] == "uint4"
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert error(model(TOKENS).logits, expected(TOKENS).logits) < 1e-5
    bl.save(model, tmp_path / "out")
    assert same_state(bl.load(tmp_path / "out"), model)


def test_the_command_line_runs_it_and_never_takes_it_for_float(tmp_path):
    rewritten_as_sdnq(causal_model(), tmp_path, "_proj")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "quantization_config.json").write_text(
        json.dumps(config.pop("quantization_config"))
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    run = CliRunner().invoke
    assert "uint4" in run(app, ["explain", str(tmp_path)]).stdout
    assert "by sdnq" in run(app, ["quantize", str(tmp_path), "-o", str(tmp_path / "out")]).stderr
    assert same_state(bl.load(tmp_path / "out"), bl.load(tmp_path))


def test_keys_that_transformers_renames(tmp_path):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = ViTModel(ViTConfig(num_hidden_layers=1, image_size=16, **sizes))
    expected, x = rewritten_as_sdnq(model, tmp_path, "dense"), torch.randn(1, 3, 16, 16)
    assert error(bl.load(tmp_path)(x).pooler_output, expected(x).pooler_output) < 1e-5


def test_a_diffusers_model(tmp_path):
    from diffusers import AutoencoderKL

    model = AutoencoderKL(block_out_channels=[32], sample_size=8)
    expected = rewritten_as_sdnq(model, tmp_path, "conv1", "diffusion_pytorch_model.safetensors")
    x = torch.randn(1, 3, 8, 8)
    assert error(bl.load(tmp_path)(x).sample, expected(x).sample) < 1e-4
