import pytest
import torch
from diffusers import DiTTransformer2DModel, PipelineQuantizationConfig
from safetensors.torch import load_file, save_file

import bitlathe as bl
from tiny_models import error, same_state


def dit():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1, "sample_size": 8}
    return DiTTransformer2DModel(**sizes, num_embeds_ada_norm=20).eval()


def answer(model):
    latents = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(1))
    return model(latents.to(model.dtype), torch.tensor([1, 5]), torch.tensor([3, 4])).sample


def test_every_way_in_and_out_gives_the_same_model(tmp_path):
    model = dit()
    expected = answer(model)
    model.save_pretrained(tmp_path / "float")
    bl.quantize(model, "int4", layers={"*.to_q": None})
    assert 0 < error(answer(model), expected) < 0.2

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
        assert torch.equal(answer(other), answer(model))


def test_casts_and_dequantizing(tmp_path):
    model = bl.quantize(dit())
    assert model.get_memory_footprint() < dit().get_memory_footprint() / 2
    bl.save(model, tmp_path / "quantized")
    half = DiTTransformer2DModel.from_pretrained(tmp_path / "quantized", torch_dtype=torch.bfloat16)
    assert half.proj_out_1.weight.dtype == torch.bfloat16
    assert error(answer(half), answer(model.to(torch.bfloat16))) < 0.02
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
