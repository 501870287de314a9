"""Seeded damage to what we parse ourselves. It is refused in words, or it changes nothing."""

import json
import random
import struct

import pytest
import torch

import bitlathe as bl
from bitlathe.formats.canonical import read_header
from support.fuzzing import ROUNDS, flipped, mutated
from tiny_models import TiedModel, same_state

SCHEMES = ["int8", "int4", bl.Scheme("uint5", svd_rank=2, hadamard=True, codebook=True)]


@pytest.fixture
def saved(tmp_path):
    bl.save(model := bl.quantize(TiedModel()), tmp_path)
    return model


def refused_or_same(folder, model):
    """Whether it was refused."""
    try:
        loaded = bl.load(folder, model=TiedModel())
    except (ValueError, FileNotFoundError):
        return True
    assert same_state(loaded, model)
    return False


@pytest.mark.parametrize("scheme", SCHEMES, ids=["int8", "int4", "refined"])
def test_weight_headers(scheme):
    """As version 1, since a checksum would refuse them all before the parser had its say."""
    data = bl.QWeight.from_float(torch.randn(8, 64), scheme)._to_canonical()
    header, end = read_header(data)
    chance, refused = random.Random(0), 0
    for _ in range(5 * ROUNDS):
        text = json.dumps(mutated(json.loads(header.to_json()), chance)).encode()
        start = bytearray(struct.pack("<4sHH", b"BLQW", 1, len(text)) + text)
        damaged = torch.cat([torch.frombuffer(start, dtype=torch.uint8), data[end:-4]])
        try:
            weight = bl.QWeight._from_canonical(damaged)
        except ValueError:
            refused += 1
        else:
            assert weight._layout.unpack(weight._buffer).values().shape == weight.shape
    assert refused > 2 * ROUNDS


def test_configs(saved, tmp_path):
    config, chance, refused = (
        json.loads((tmp_path / "config.json").read_text()),
        random.Random(0),
        0,
    )
    for _ in range(ROUNDS):
        (tmp_path / "config.json").write_text(json.dumps(mutated(config, chance)))
        refused += refused_or_same(tmp_path, saved)
    assert refused > ROUNDS / 2


def test_indexes(saved, tmp_path):
    (tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(["gain", "body.bias"], "a.safetensors")}
    chance, refused = random.Random(0), 0
    for _ in range(ROUNDS):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(mutated(index, chance)))
        refused += refused_or_same(tmp_path, saved)
    assert refused > ROUNDS / 3


def test_flipped_bits(saved, tmp_path):
    file, chance, refused = tmp_path / "model.safetensors", random.Random(0), 0
    data = file.read_bytes()
    for _ in range(2 * ROUNDS):
        # Half fall among the header and the float tensors, which are a small part of the file.
        file.write_bytes(flipped(data, chance, chance.choice([1200, len(data)])))
        refused += refused_or_same(tmp_path, saved)
    assert refused > 1.5 * ROUNDS
