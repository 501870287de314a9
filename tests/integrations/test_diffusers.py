import pytest
import torch
from diffusers import DiTTransformer2DModel, PipelineQuantizationConfig
from safetensors.torch import load_file, save_file

import bitlathe as bl
from tiny_models import denoised, dit, error, same_state


def test_every_way_in_and_out_gives_the_same_model(tmp_path):
    model = dit()
    expected = denoised(model)
    model.save_pretrained(tmp_path / "float")
    bl.quantize(model, "int4", layers={"*.to_q": None})
    assert 0 < error(denoised(model), expected) < 0.2

    config = bl.BitlatheConfig("int4", layers={"*.to_q": None})
    PipelineQuantizationConfig(quant_mapping={"transformer": config})
    streamed = DiTTransformer2DModel.from_pretrained(tmp_path / "float", quantization_config=config)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    bl.save(streamed, tmp_path / "ours")
    for other in (
        streamed,
        DiTTransformer2DModel.from_pretrained(tmp_path / "ours"),
        DiTTransformer2DModel.from_pretrained(tmp_path / "ours", device_map="cpu"),
        bl.load(tmp_path / "sharded"),
        bl.load(tmp_path / "ours", model=dit()),
    ):
        assert same_state(other, model)
        assert torch.equal(denoised(other), denoised(model))


def test_casts_and_dequantizing(tmp_path):
    model = bl.quantize(dit())
    assert model.get_memory_footprint() < dit().get_memory_footprint() / 2
    bl.save(model, tmp_path / "quantized")
    half = DiTTransformer2DModel.from_pretrained(tmp_path / "quantized", torch_dtype=torch.bfloat16)
    assert half.proj_out_1.weight.dtype == torch.bfloat16
    assert error(denoised(half), denoised(model.to(torch.bfloat16))) < 0.02
    bl.dequantize(model).save_pretrained(tmp_path / "float")
    assert "quantiz" not in (tmp_path / "float" / "config.json").read_text()


def test_a_damaged_weight_is_named(tmp_path):
    bl.save(bl.quantize(dit()), tmp_path)
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    tensors["proj_out_1.weight"] = tensors["proj_out_1.weight"][:-1]
    save_file(tensors, file)
    with pytest.raises(ValueError, match="proj_out_1.weight: .*size"):
        DiTTransformer2DModel.from_pretrained(tmp_path)
    del tensors["proj_out_1.weight"]
    save_file(tensors, file)
    with pytest.raises(ValueError, match="missing proj_out_1.weight"):
        DiTTransformer2DModel.from_pretrained(tmp_path)
