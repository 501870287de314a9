"""Saving into a folder that is in use, and dying at any moment of it."""

import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch import nn

import bitlathe as bl
from bitlathe.models.checkpoints.staging import staged
from tiny_models import mlp, same_state


class Files(dict):
    def save_pretrained(self, folder):
        for name, text in self.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)


def seen_in(folder):
    """What any program would read there."""
    paths = (path for path in folder.rglob("*") if ".bitlathe" not in str(path) and path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def hidden_in(folder):
    return [path for path in folder.rglob("*") if ".bitlathe" in path.name or path.is_symlink()]


def test_an_open_log_and_the_working_directory_survive(tmp_path, monkeypatch):
    model = bl.quantize(mlp())
    bl.save(model, tmp_path)
    (tmp_path / "model-best-of-3.safetensors").write_text("mine")
    monkeypatch.chdir(tmp_path)
    with Path("log").open("w", buffering=1) as log:
        for epoch in range(3):
            print(epoch, file=log)
            bl.save(model, ".", overwrite=True)
    assert Path("log").read_text() == "0\n1\n2\n"
    assert Path("model-best-of-3.safetensors").read_text() == "mine"
    assert same_state(bl.load(".", model=mlp(1)), model)
    assert not hidden_in(tmp_path)


@pytest.mark.parametrize("before", ["sharded", "whole", "empty"])
def test_a_kill_at_any_step_leaves_the_old_or_the_new(tmp_path, monkeypatch, before):
    folder = tmp_path / "live/model"
    folder.mkdir(parents=True)
    if before != "empty":
        bl.save(
            bl.quantize(mlp(), "int4"), folder, extras=[Files({"vocab": "old", "note": "kept"})]
        )
    if before == "sharded":
        (folder / "model.safetensors").rename(folder / "part.safetensors")
        (folder / "model.safetensors.index.json").write_text(
            '{"weight_map": {"0.bias": "part.safetensors"}}'
        )
    old, remains = seen_in(folder), []

    def copying_first(function):
        def step(*args, **kwargs):
            with pytest.MonkeyPatch.context() as plain:
                for name, original in originals.items():
                    plain.setattr(os, name, original)
                copy = tmp_path / str(len(remains)) / "model"
                remains.append(shutil.copytree(folder, copy, symlinks=True))
            return function(*args, **kwargs)

        return step

    model = bl.quantize(mlp(1))
    originals = {name: getattr(os, name) for name in ("replace", "rename", "unlink", "link")}
    with monkeypatch.context() as patch:
        for name, original in originals.items():
            patch.setattr(os, name, copying_first(original))
        bl.save(model, folder, overwrite=True, extras=[Files({"vocab": "new", "pool/kind": "max"})])
    new = seen_in(folder)
    assert "part.safetensors" not in new

    states = [seen_in(copy) for copy in remains]
    assert old in states
    assert new in states
    for copy, state in zip(remains, states, strict=True):
        assert state in (old, new)
        bl.save(model, copy, overwrite=True)
        assert load_file(copy / "model.safetensors").keys() == model.state_dict().keys()
        assert seen_in(copy).get("vocab") == state.get("vocab")
        assert not hidden_in(copy)


def test_a_file_system_without_links(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("not supported")

    bl.save(bl.quantize(mlp()), tmp_path)
    monkeypatch.setattr(os, "link", refuse)
    bl.save(model := bl.quantize(mlp(1)), tmp_path, overwrite=True)
    assert same_state(bl.load(tmp_path, model=mlp()), model)
    assert not hidden_in(tmp_path)


def test_a_save_clears_dead_staging_folders_and_spares_live_ones(tmp_path):
    (dead := tmp_path / f".bitlathe-partial-{'0' * 32}").mkdir()
    with staged(tmp_path / "slow", overwrite=False) as staging:
        (staging / "file").write_text("half")
        bl.save(nn.Linear(4, 4), tmp_path / "quick")
    assert not dead.exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["quick", "slow"]
    assert (tmp_path / "slow/file").read_text() == "half"
