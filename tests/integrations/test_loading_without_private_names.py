"""Each private name that loading uses is hidden from bitlathe in turn."""

import pytest
import torch
import transformers
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe import compat
from bitlathe.cli import app
from bitlathe.compat import accelerate, diffusers, transformers_loading
from tiny_models import TOKENS, causal_model, dit, same_state


@pytest.fixture
def hide(monkeypatch):
    """The library itself still needs the name, so only our lookups fail."""
    find = compat.find

    def hide(name):
        for module in (compat, accelerate, diffusers, transformers_loading):
            monkeypatch.setattr(module, "find", lambda path: None if name in path else find(path))

    compat.warn_of_missing.cache_clear()
    return hide


@pytest.mark.parametrize(("make", "name"), [(causal_model, "safe_open"), (dit, "load_file")])
def test_streaming_reads_the_model_whole(make, name, hide, tmp_path):
    make().save_pretrained(tmp_path / "float")
    hide(name)
    arguments = ["quantize", str(tmp_path / "float"), "-o", str(tmp_path / "out"), "--no-compare"]
    assert CliRunner().invoke(app, arguments).stderr.count(name) == 1
    assert same_state(bl.load(tmp_path / "out"), bl.quantize(make()))


def test_offloaded_floats_are_quantized_at_each_call(hide, tmp_path):
    causal_model().save_pretrained(tmp_path)
    hide("WeightConverter")
    with pytest.warns(RuntimeWarning, match="WeightConverter") as heard:
        model = transformers.LlamaForCausalLM.from_pretrained(
            tmp_path, quantization_config=bl.BitlatheConfig(), device_map={"": "disk"}
        )
    assert len(heard) == 1
    expected = bl.quantize(causal_model())(TOKENS).logits
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=0.01, rtol=0)


def test_a_checkpoint_loads_without_knowing_how_keys_are_renamed(hide, tmp_path, monkeypatch):
    bl.save(model := bl.quantize(causal_model("mixtral")), tmp_path)
    renamer = transformers_loading.renamer
    monkeypatch.setattr(transformers_loading, "renamer", lambda steps: renamer([object()]))
    monkeypatch.setattr(transformers_loading, "mark_as_loaded", lambda tensor: None)
    monkeypatch.setattr(transformers_loading, "target_of", lambda step: None)
    with pytest.warns(RuntimeWarning, match="rename_source_key"):
        assert same_state(bl.load(tmp_path), model)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("revert_weight_conversion", transformers_loading.keys_by_saved_name),
        ("ModuleGroup", diffusers.substitute_in_disk_groups),
        ("set_module_tensor_to_device", accelerate.convert_onloaded),
    ],
)
def test_the_others_give_one_warning(name, use, hide):
    hide(name)
    with pytest.warns(RuntimeWarning, match=name) as heard:
        assert not use(None)
        assert not use(None)
    assert len(heard) == 1
