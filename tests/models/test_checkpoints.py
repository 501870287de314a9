import json
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import bitlathe as bl
from bitlathe.models.checkpoints import saving
from tiny_models import TOKENS, TiedModel, mlp, same_state


@pytest.fixture
def saved(tmp_path):
    model = bl.quantize(TiedModel(), "int4")
    bl.save(model, tmp_path / "model")
    return model, tmp_path / "model"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rewrite(folder, change):
    file = folder / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)


@pytest.mark.parametrize("skeleton", ["float", "meta", "quantized"])
def test_a_round_trip_is_exact(saved, skeleton):
    model, folder = saved
    with torch.device("meta" if skeleton == "meta" else "cpu"):
        empty = bl.quantize(TiedModel()) if skeleton == "quantized" else TiedModel()
    assert bl.load(folder, model=empty) is empty
    assert empty.head.weight is empty.table.weight
    assert same_state(empty, model)
    assert torch.equal(empty(TOKENS), model(TOKENS))


def test_the_folder_holds_json_and_safetensors_with_a_tied_weight_once(saved):
    _, folder = saved
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    assert set(load_file(folder / "model.safetensors")) == {
        "table.weight",
        "body.weight",
        "body.bias",
        "gain",
    }


def test_a_computed_weight_loads_into_its_skeleton(tmp_path):
    def make():
        return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(64, 32)))

    model = bl.quantize(make())
    bl.save(model, tmp_path)
    assert same_state(bl.load(tmp_path, model=make()), model)


def cut_file(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])


def huge_header(folder):
    file = folder / "model.safetensors"
    file.write_bytes(struct.pack("<Q", 1 << 60) + file.read_bytes()[8:])


def newer_config(folder):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["format_version"] += 1
    (folder / "config.json").write_text(json.dumps(config))


def index_naming(name):
    def damage(folder):
        (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
        index = {"weight_map": {"gain": name.format(parent=folder.parent)}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    return damage


def tensor_changed(key, change):
    return lambda folder: rewrite(folder, lambda t: t.update({key: change(t.get(key))}))


def bytes_replaced(old, new):
    def change(data):
        return torch.frombuffer(bytearray(data.numpy()).replace(old, new, 1), dtype=torch.uint8)

    return tensor_changed("body.weight", change)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_file, "cut short"),
        (huge_header, "damaged"),
        (newer_config, "format version 3.*upgrade"),
        (bytes_replaced(b"BLQW\2", b"BLQW\xff"), "format version 255"),
        (bytes_replaced(b"[64,64]", b"[99,99]"), "body.weight: size mismatch"),
        (tensor_changed("body.weight", lambda data: data[:-1]), "body.weight: .*size"),
        (tensor_changed("body.bias", lambda data: data[:-1]), "body.bias: size mismatch"),
        (tensor_changed("stray", lambda _: torch.ones(1)), "stray"),
        (lambda folder: rewrite(folder, lambda t: t.pop("body.weight")), "missing body.weight"),
        (lambda folder: (folder / "config.json").write_text("{"), "damaged"),
        (lambda folder: (folder / "config.json").write_text("{}"), "not a bitlathe checkpoint"),
        (index_naming("../model.safetensors"), "outside its folder"),
        (index_naming("{parent}/model.safetensors"), "outside its folder"),
        (index_naming("model.bin"), "only safetensors"),
    ],
)
def test_damage_is_named_and_the_skeleton_is_untouched(saved, damage, message):
    _, folder = saved
    damage(folder)
    skeleton = TiedModel()
    before = {key: value.clone() for key, value in skeleton.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        bl.load(folder, model=skeleton)
    assert all(torch.equal(value, before[key]) for key, value in skeleton.state_dict().items())


def test_loading_says_what_it_lacks(saved):
    _, folder = saved
    with pytest.raises(FileNotFoundError, match="no folder"):
        bl.load(folder / "absent")
    with pytest.raises(NotADirectoryError, match="name the folder"):
        bl.load(folder / "model.safetensors")
    with pytest.raises(ValueError, match="pass it as `model=`"):
        bl.load(folder)
    with torch.device("meta"):
        skeleton = TiedModel()
        skeleton.register_buffer("angles", torch.ones(3), persistent=False)
    with pytest.raises(ValueError, match="angles is on the meta device"):
        bl.load(folder, model=skeleton)


def test_a_folder_in_use_is_refused(saved, tmp_path):
    model, folder = saved
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="not empty"):
        bl.save(model, folder)
    with pytest.raises(FileExistsError, match="only a checkpoint"):
        bl.save(model, tmp_path, overwrite=True)
    with pytest.raises(NotADirectoryError):
        bl.save(model, folder / "config.json")
    assert contents(tmp_path) == before


class Note:
    def save_pretrained(self, folder):
        Path(folder, "note.txt").write_text("kept")


def test_an_extra_may_come_alone_but_must_save_itself(tmp_path):
    with pytest.raises(TypeError, match="save_pretrained"):
        bl.save(mlp(), tmp_path, extras=["tokenizer"])
    bl.save(mlp(), tmp_path, extras=Note())
    assert (tmp_path / "note.txt").exists()


def test_overwriting_keeps_other_files(tmp_path):
    bl.save(bl.quantize(TiedModel()), tmp_path / "model", extras=[Note()])
    model = bl.quantize(mlp())
    bl.save(model, tmp_path / "model", overwrite=True)
    assert same_state(bl.load(tmp_path / "model", model=mlp(1)), model)
    assert (tmp_path / "model" / "note.txt").read_text() == "kept"
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("name", ["model", "new", "empty"])
def test_a_full_disk_leaves_things_as_they_were(saved, tmp_path, monkeypatch, name):
    def fill_disk(tensors, file, metadata):
        file.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "empty").mkdir()
    before = contents(tmp_path), set(tmp_path.rglob("*"))
    monkeypatch.setattr(saving, "save_file", fill_disk)
    with pytest.raises(OSError, match="No space"):
        bl.save(saved[0], tmp_path / name, overwrite=True)
    assert (contents(tmp_path), set(tmp_path.rglob("*"))) == before
