"""A checkpoint's weights are repacked once, and from then on mapped from the cache folder."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import bitlathe as bl
from bitlathe.formats.huge_pages import HUGE_PAGE
from bitlathe.jit.quotas import PACKED_WEIGHTS
from bitlathe.models.checkpoints import packed_copies
from tiny_models import TOKENS, causal_model

X = torch.linspace(-1, 1, 512)[None]


def build():
    return nn.Sequential(nn.Linear(512, 700), nn.Linear(700, 50))


@pytest.fixture
def copies(saving, monkeypatch, tmp_path):
    """Lists the copies in the cache folder."""
    monkeypatch.setenv("BITLATHE_WEIGHT_CACHE_MB", "1")
    monkeypatch.setattr(packed_copies, "LEAST_BYTES", 0)
    return lambda: sorted(tmp_path.glob("*.weights"))


def saved(folder):
    bl.save(model := bl.quantize(build()), folder, overwrite=True)
    return model(X)


def loaded(folder):
    """The model, and whether any weight was repacked."""
    model = build()
    return model, any(choice.op == "repack" for choice in bl.explain(bl.load, folder, model))


def test_a_second_load_maps_the_copy_and_cannot_write_to_it(copies, tmp_path):
    expected = saved(tmp_path / "a")
    for is_first in (True, False, False):
        model, has_repacked = loaded(tmp_path / "a")
        assert has_repacked == is_first and torch.equal(model(X), expected)
        model[0].weight._packed.zero_()
    (copy,) = copies()
    model = loaded(tmp_path / "a")[0]
    copy.unlink()
    assert torch.equal(model(X), expected)


def test_a_transformers_model_gets_one_too(copies, tmp_path):
    bl.save(model := bl.quantize(causal_model()), tmp_path / "a")
    for dtype in (None, torch.bfloat16, None):
        again = bl.load(tmp_path / "a", dtype=dtype)
        assert again.lm_head.weight.dtype == (dtype or torch.float32) and len(copies()) == 1
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)


def flip(path, at):
    status, content = path.stat(), bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_damaged_or_stale_copy_is_made_anew(copies, tmp_path):
    folder = tmp_path / "a"
    expected = saved(folder)
    loaded(folder)
    (copy,) = copies()
    for damage in (lambda: flip(copy, 5000), lambda: flip(copy, -1), lambda: copy.write_text("")):
        damage()
        model, has_repacked = loaded(folder)
        assert has_repacked and torch.equal(model(X), expected)
    expected = saved(folder)
    assert torch.equal(loaded(folder)[0](X), expected) and copies() == [copy]
    flip(folder / "model.safetensors", -20_000)
    with pytest.raises(ValueError, match="damaged"):
        loaded(folder)
    assert not copies()


def test_a_copy_is_written_a_huge_page_at_a_time():
    pieces = [os.urandom(size) for size in (5, HUGE_PAGE - 5, 0, 2 * HUGE_PAGE + 9, 3)]
    written = [bytes(page) for page in packed_copies._in_huge_pages(map(memoryview, pieces))]
    assert [*map(len, written)] == [HUGE_PAGE] * 3 + [12]
    assert b"".join(written) == b"".join(pieces)


def test_loads_at_once_make_one_copy(copies, tmp_path):
    saved(tmp_path / "a")
    with ThreadPoolExecutor(3) as pool:
        assert sum(repacked for _, repacked in pool.map(loaded, [tmp_path / "a"] * 3)) == 1


def test_copies_keep_to_their_limit_and_to_the_disk(copies, tmp_path, monkeypatch):
    for name in "abc":
        expected = saved(tmp_path / name)
        loaded(tmp_path / name)
    assert len(copies()) == 2 and PACKED_WEIGHTS.used_bytes() <= 10**6
    assert not loaded(tmp_path / "c")[1]
    monkeypatch.setattr(packed_copies, "_SHARE_OF_DISK", 0)
    assert loaded(tmp_path / "a")[1] and loaded(tmp_path / "a")[1]
    monkeypatch.setenv("BITLATHE_CACHE_DIR", str(tmp_path / "c" / "config.json"))
    assert torch.equal(loaded(tmp_path / "c")[0](X), expected)
