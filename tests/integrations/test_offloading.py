"""Quantized weights under accelerate's and diffusers' offloading, and in other processes."""

import pickle
from multiprocessing.reduction import ForkingPickler

import accelerate
import pytest
import torch
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import set_module_tensor_to_device
from diffusers.hooks import apply_group_offloading

import bitlathe as bl
from tiny_models import TOKENS, TiedModel, causal_model, denoised, dit, operators, same_state

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")


def llama():
    return causal_model(num_hidden_layers=4, tie_word_embeddings=True)


def logits(model):
    return model(TOKENS).logits


def without_values(model):
    return [name for name, weight in model.named_parameters() if weight.is_meta]


@pytest.mark.parametrize(
    "offload",
    [
        lambda model, _: accelerate.cpu_offload(model, CPU),
        lambda model, folder: accelerate.disk_offload(model, folder, CPU),
        lambda model, folder: accelerate.dispatch_model(
            model,
            {"table": "cpu", "head": "cpu", "gain": "cpu", "body": "disk"},
            offload_dir=folder,
        ),
    ],
    ids=["memory", "disk", "partly"],
)
@pytest.mark.filterwarnings("ignore:The following device_map keys")
def test_accelerate(offload, tmp_path):
    model = bl.quantize(TiedModel(), "int4").to(torch.bfloat16)
    expected = model(TOKENS)
    offload(model, tmp_path)
    for _ in range(2):
        assert "body.weight" in without_values(model)
        assert torch.equal(model(TOKENS), expected)
    assert "dequantize" not in operators(model, TOKENS)
    remove_hook_from_module(model, recurse=True)
    assert not without_values(model)
    assert torch.equal(model(TOKENS), expected)


def test_float_values_cannot_be_put_in_a_quantized_weights_place():
    layer = bl.nn.Linear(32, 32)
    with pytest.raises(RuntimeError, match="read-only"):
        set_module_tensor_to_device(layer, "weight", "cpu", torch.ones(32, 32))


@pytest.mark.parametrize("to_disk", [False, True])
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_diffusers_groups(level, to_disk, tmp_path):
    model = bl.quantize(causal_model(num_hidden_layers=2))
    expected, folder = logits(model), str(tmp_path) if to_disk else None
    apply_group_offloading(
        model, CPU, CPU, level, num_blocks_per_group=1, offload_to_disk_path=folder
    )
    with torch.no_grad():
        assert all(torch.equal(logits(model), expected) for _ in range(2))
    written = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert to_disk == (0 < written < 1.2 * bl.report(model).nbytes)


@pytest.mark.parametrize("source", ["float", "quantized"])
@pytest.mark.parametrize(("make", "run"), [(llama, logits), (dit, denoised)])
def test_device_maps(make, run, source, tmp_path, monkeypatch):
    model = make()
    model.save_pretrained(tmp_path / "float")
    bl.quantize(model).save_pretrained(tmp_path / "quantized")
    monkeypatch.setattr(type(model), "_no_split_modules", type(model)._no_split_modules or [])
    options = {"quantization_config": bl.BitlatheConfig()} if source == "float" else {}
    size = model.get_memory_footprint()

    def load(**placement):
        return type(model).from_pretrained(tmp_path / source, **options, **placement)

    whole = load(device_map="auto", max_memory={"cpu": 2 * size})
    assert not without_values(whole)
    assert same_state(whole, model)
    for placement in (
        {"device_map": "auto", "max_memory": {"cpu": size * 3 // 4}},
        {"device_map": {"": "disk"}},
    ):
        offloaded = load(**placement, offload_folder=tmp_path / "offloaded")
        assert without_values(offloaded)
        assert offloaded.get_memory_footprint() == size
        with monkeypatch.context() as patch:
            patch.delattr("bitlathe.nn._hooks.quantize_weight")  # the disk holds bytes, not floats
            assert torch.equal(run(offloaded), run(model))
    if make is llama:  # diffusers cannot save an offloaded float model either
        offloaded.save_pretrained(tmp_path / "again")
        assert same_state(bl.load(tmp_path / "again"), model)


def test_another_process_is_given_the_weights_own_memory():
    model = bl.quantize(TiedModel())
    expected = model(TOKENS)
    received = pickle.loads(ForkingPickler.dumps(model))
    assert model.body.weight.is_shared()  # a temporary copy would be gone before a worker starts
    assert received.head.weight is received.table.weight
    assert torch.equal(received(TOKENS), expected)
    assert torch.equal(model(TOKENS), expected)
