"""Checkpoints of GPTQ, AWQ, compressed-tensors, bitsandbytes and FP8.

Each is written by its own package where that is installed, and the package's decoding is the
oracle. GPTQ and AWQ are also packed here by hand, since auto-round is heavy to install.
"""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import bitlathe as bl
from tiny_models import TOKENS, causal_model, error, same_state

GROUP = 32


@pytest.fixture(autouse=True)
def reference():
    """tests/kernels has these formats on generated kernels."""
    with bl.limit_isa("reference"):
        yield


def write(folder, settings, pack, kind="llama", **options):
    """`pack` gives a matrix's tensors and what they stand for. Returns a model of those values."""
    model = causal_model(kind, **{"hidden_size": 128, "intermediate_size": 256} | options).half()
    model.save_pretrained(folder / "float")
    stored, exact = {}, {}
    for key, weight in load_file(folder / "float/model.safetensors").items():
        tensors, exact[key] = {"weight": weight}, weight
        if key.endswith("_proj.weight"):
            tensors, exact[key] = pack(weight.float())
        stored |= {
            key.removesuffix("weight") + name: x.contiguous().clone() for name, x in tensors.items()
        }
    save_file(stored, folder / "model.safetensors")
    save_file(
        {k: v.float().contiguous() for k, v in exact.items()}, folder / "float/model.safetensors"
    )
    config = json.loads((folder / "float/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return type(model).from_pretrained(folder / "float", dtype=torch.float32)


def check(folder, expected, size=1.08):
    loaded = bl.load(folder)
    for key, weight in expected.named_parameters():
        found, allowed = loaded.get_parameter(key).dequantize(), 1e-6 * weight.abs().max().item()
        torch.testing.assert_close(found, weight.detach(), rtol=0, atol=allowed, msg=key)
    assert error(loaded(TOKENS).logits, expected(TOKENS).logits) < 0.03
    assert bl.report(loaded).nbytes < size * (folder / "model.safetensors").stat().st_size
    bl.save(loaded, folder / "ours")
    assert same_state(bl.load(folder / "ours"), loaded)
    return loaded


def rounded(weight, bits, *, symmetric=False, scattered=False):
    """Codes, scales, zero points, each input's group, and the values that those stand for."""
    rows, columns = weight.shape
    shuffled = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
    groups, shape = (
        (shuffled if scattered else torch.arange(columns)) // GROUP,
        (rows, columns // GROUP),
    )
    scales = (0.1 / 2**bits * (1 + torch.rand(shape))).half().float()
    zeros = torch.full(shape, 1 << bits - 1) if symmetric else torch.randint(1, 1 << bits, shape)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, scales, zeros, groups, scales[:, groups] * (codes - zeros[:, groups])


def words(codes, bits):
    """Each row as a little-endian bit stream in int32."""
    stream = (codes[..., None] >> torch.arange(bits) & 1).reshape(len(codes), -1, 32)
    return (stream << torch.arange(32)).sum(-1).int()


def gptq(bits, version, **options):
    def pack(weight):
        codes, scales, zeros, groups, values = rounded(weight, bits, **options)
        packed = {
            "qweight": words(codes, bits).T,
            "qzeros": words(zeros.T - int(version == "gptq"), bits),
        }
        rest = {"scales": scales.T.half(), "g_idx": groups.int(), "bias": torch.zeros(len(weight))}
        return packed | rest, values

    return {"quant_method": "gptq", "bits": bits, "checkpoint_format": version}, pack


def awq(weight):
    codes, scales, zeros, _, values = rounded(weight, 4)
    order = (
        torch.arange(0, len(weight), 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    ).flatten()
    packed = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4)}
    return packed | {"scales": scales.T.half()}, values


@pytest.mark.parametrize(
    ("bits", "version", "options"),
    [
        (4, "gptq", {"symmetric": True}),
        (4, "gptq", {"scattered": True}),
        (3, "gptq_v2", {}),
        (8, "gptq", {}),
    ],
)
def test_gptq(bits, version, options, tmp_path):
    loaded = check(tmp_path, write(tmp_path, *gptq(bits, version, **options)))
    assert ("permuted" in bl.report(loaded)[1].format) == ("scattered" in options)


def test_experts_are_stacked(tmp_path):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    expected = write(tmp_path, *gptq(4, "gptq", scattered=True), "qwen3_moe", **sizes)
    check(tmp_path, expected)


def test_awq(tmp_path):
    check(tmp_path, write(tmp_path, {"quant_method": "awq", "version": "GEMM"}, awq))


def test_an_early_gptq_folder(tmp_path):
    expected = write(tmp_path, None, gptq(4, "gptq")[1])
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert error(bl.load(tmp_path)(TOKENS).logits, expected(TOKENS).logits) < 0.03


@pytest.mark.parametrize(("method", "bits"), [("gptq", 2), ("gptq", 3), ("gptq", 4), ("awq", 4)])
def test_what_auto_round_packs(method, bits, tmp_path):
    pytest.importorskip("auto_round")
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def pack(weight):
        _, scales, zeros, _, values = rounded(weight, bits)
        linear = nn.Linear(*reversed(weight.shape), bias=False)
        linear.weight.data = values
        if method == "awq":
            layer = WQLinear_GEMM.from_linear(linear, 4, GROUP, False, scales.T, zeros.T, "cpu")
        else:
            layer = QuantLinear(bits, GROUP, linear.in_features, linear.out_features, False)
            layer.pack(linear, scales, zeros, None, "cpu")
        return {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}, values

    check(tmp_path, write(tmp_path, {"quant_method": method, "bits": bits}, pack))


@pytest.mark.parametrize(
    ("format", "arguments"),
    [
        ("pack-quantized", {"num_bits": 4, "group_size": 32}),
        ("pack-quantized", {"num_bits": 4, "group_size": 64, "symmetric": False}),
        ("pack-quantized", {"num_bits": 5, "strategy": "channel", "symmetric": False}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
        ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [32, 128]}),
    ],
)
def test_compressed_tensors(format, arguments, tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor

    weights = library.QuantizationArgs(**arguments)
    scheme = library.QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = BaseCompressor.get_value_from_registry(format)

    def pack(weight):
        rows, columns = weight.shape
        shapes = {"tensor": (1,), "channel": (rows, 1), "block": (rows // 32, columns // 128)}
        shape = shapes.get(weights.strategy) or (rows, columns // weights.group_size)
        scale = (0.2 / 2**weights.num_bits * (1 + torch.rand(shape))).half().float()
        zero = torch.randint(-3, 4, shape, dtype=torch.int8) * (not weights.symmetric)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        tensors = compressor.compress(state, scheme)
        values = compressor.decompress(tensors, scheme)["weight"]
        return tensors | {"weight_scale": scale.half()}, values

    groups = {"all": {"weights": weights.model_dump(mode="json")}}
    settings = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    check(tmp_path, write(tmp_path, settings, pack))


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])
def test_compressed_tensors_in_fp4(kind, tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor

    scheme, format = library.preset_name_to_scheme(f"{kind}A16", []), f"{kind}-pack-quantized"
    compressor = BaseCompressor.get_value_from_registry(format)

    def pack(weight):
        """Scales are powers of two, since the package decodes in bfloat16."""
        shape = len(weight), weight.shape[1] // scheme.weights.group_size
        state = {"weight": weight, "weight_scale": 2.0 ** torch.randint(-7, -5, shape)}
        if kind == "nvfp4":
            state["weight_scale"] *= 64
            state["weight_global_scale"] = torch.tensor([64.0])
        tensors = compressor.compress(state, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    settings = {"quant_method": "compressed-tensors", "format": format}
    check(tmp_path, write(tmp_path, settings, pack), size=1.1 if kind == "mxfp4" else 1.05)


def test_nvfp4_keeps_its_scales_in_a_byte_each(tmp_path):
    def pack(weight):
        codes = torch.randint(16, weight.shape, dtype=torch.uint8)
        fields = torch.randint(127, (len(weight), weight.shape[1] // 16), dtype=torch.uint8)
        scales, divisor = fields.view(torch.float8_e4m3fn), torch.tensor([12345.6])
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        levels = torch.cat([sizes, -sizes])[codes.long()]
        tensors = {"weight_packed": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}
        values = levels * (scales.float() / divisor).repeat_interleave(16, dim=1)
        return tensors | {"weight_global_scale": divisor}, values

    settings = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
    check(tmp_path, write(tmp_path, settings, pack), size=1.05)


@pytest.mark.parametrize(("nested", "width"), [(False, 128), (True, 128), (False, 96)])
def test_bitsandbytes(nested, width, tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")

    def pack(weight):
        codes, state = functional.quantize_4bit(
            weight, quant_type="nf4", compress_statistics=nested
        )
        parts = {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
        return {"weight": codes} | parts, functional.dequantize_4bit(codes, state)

    settings = {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}
    check(tmp_path, write(tmp_path, settings, pack, hidden_size=width))


@pytest.mark.parametrize("scale_type", [torch.float32, torch.float8_e8m0fnu])
def test_fp8_in_blocks(scale_type, tmp_path):
    def pack(weight):
        rows, columns = weight.shape
        scales = (3e-4 * (1 + 3 * torch.rand(-(-rows // 128), columns // 128))).to(scale_type)
        each = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows]
        codes = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors = {"weight": codes, "weight_scale_inv": scales, "input_scale": torch.ones(1)}
        return tensors, codes.float() * each

    expected = write(tmp_path, {"quant_method": "fp8", "weight_block_size": [128, 128]}, pack)
    with pytest.warns(UserWarning, match="does not use .*up_proj.input_scale"):
        check(tmp_path, expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "hqq"}, "quantized by hqq"),
        ({"quant_method": "awq", "version": "gemv"}, "not 4 in gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "not marlin"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "not LLM.int8"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transforms"),
        ({"quant_method": "gptq"}, "size mismatch"),  # these tensors are AWQ's
        ({"quant_method": "fp8"}, "qweight, which the model has no place"),
    ],
)
def test_what_would_be_misread_is_refused(settings, message, tmp_path):
    write(tmp_path, settings, awq)
    with pytest.raises(ValueError, match=message):
        bl.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("g_idx", lambda x: x + 2**20, "index of groups"),
        ("scales", lambda x: x[:-1], "size mismatch"),
        ("scales", lambda x: x / 0, "NaN or infinite"),
        ("qweight", lambda x: x[:, :-1], "size mismatch"),
        ("qzeros", lambda x: x.float(), "size mismatch"),
        ("bias", lambda x: x + 1, "no place"),
    ],
)
def test_damaged_tensors_are_named(name, change, message, tmp_path):
    write(tmp_path, *gptq(4, "gptq"))
    tensors = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    key = f"model.layers.0.mlp.up_proj.{name}"
    save_file(tensors | {key: change(tensors[key]).contiguous()}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"up_proj.*{message}"):
        bl.load(tmp_path)
