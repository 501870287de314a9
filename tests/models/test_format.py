"""`format_1*/` hold what the first release writes. Every later one must load them unchanged."""

import json
import struct
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import nn

import bitlathe as bl
from tiny_models import error

FOLDER = Path(__file__).with_name("format_1")


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 5))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(2, 3, 16))


def skeleton():
    """One layer of every kind."""
    layers = {
        "table": nn.Embedding(11, 16),
        "attention": nn.MultiheadAttention(16, 2),
        "wide": nn.Linear(37, 3),
        "gpt": Conv1D(),
        "experts": Experts(),
        "head": nn.Linear(16, 11, bias=False),
    }
    layers["head"].weight = layers["table"].weight
    return nn.ModuleDict(layers)


def decode(data):
    """A reader written from docs/checkpoints.md alone."""
    magic, version, length = struct.unpack("<4sHH", data[:8])
    assert (magic, version) == (b"BLQW", 1)
    header = json.loads(data[8 : 8 + length])
    *outer, columns = header["shape"]
    rows, bits = int(np.prod(outer)), int(header["number"][-1])
    end = 8 + length + rows * -(-columns * bits // 8)
    stream = np.frombuffer(data[8 + length : end], np.uint8).reshape(rows, -1)
    fields = np.unpackbits(stream, axis=1, bitorder="little")[:, : columns * bits]
    codes = fields.reshape(rows, columns, bits) @ 2.0 ** np.arange(bits)
    floats = torch.frombuffer(bytearray(data[end:]), dtype=getattr(torch, header["scale_dtype"]))
    scaling = floats.float().numpy().reshape(rows, -1, 1 + header["offset"])
    scaling = scaling[:, np.arange(columns) // (header["group"] or columns)]
    if header["offset"]:
        return torch.tensor(codes * scaling[..., 0] + scaling[..., 1])
    return torch.tensor((codes - 2 ** (bits - 1)) * scaling[..., 0])


def test_the_first_format_loads_to_the_values_that_its_description_gives():
    model = bl.load(FOLDER, model=skeleton())
    stored = load_file(FOLDER / "model.safetensors")
    assert model.head.weight is model.table.weight
    assert [row.scheme.weights for row in bl.report(model)] == [
        "int8",
        "int4",
        "int3",
        "uint5",
        "int8",
        "int4",
    ]
    for key, data in stored.items():
        weight = model.get_parameter(key)
        if data.dtype == np.uint8:
            expected = decode(data.tobytes())
            expected = expected.T if key == "gpt.weight" else expected.view(weight.shape)
            assert error(weight.dequantize(), expected) < 1e-6
        else:
            assert torch.equal(weight, torch.tensor(data))


def test_a_static_filter_of_the_first_format_keeps_its_range_and_its_bound():
    folder = FOLDER.with_name("format_1_static")
    model = bl.load(folder, model=nn.Sequential(nn.Conv2d(3, 2, 2, bias=False)))
    data = load_file(folder / "model.safetensors")["0.weight"].tobytes()
    weight = decode(data[:-8]).view(2, 2, 2, 3).movedim(-1, 1).float()
    low, high = struct.unpack("<2f", data[-8:])
    x = torch.linspace(2 * low, 2 * high, 75).view(1, 3, 5, 5)
    assert error(model(x), nn.functional.conv2d(x.clamp(low, high), weight)) < 0.01
    assert "bounded" in bl.explain(model, x)[0].problem
