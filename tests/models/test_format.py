"""`format_*/` hold what each release writes. Every later one must load them unchanged."""

import io
import json
import math
import struct
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from scipy.linalg import hadamard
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
    assert (magic, version) in [(b"BLQW", 1), (b"BLQW", 2)]
    header = json.loads(data[8 : 8 + length])
    *outer, columns = header["shape"]
    rows, bits = int(np.prod(outer)), int(header["number"].lstrip("uint"))
    end = 8 + length + rows * -(-columns * bits // 8)
    stream = np.frombuffer(data[8 + length : end], np.uint8).reshape(rows, -1)
    fields = np.unpackbits(stream, axis=1, bitorder="little")[:, : columns * bits]
    codes = fields.reshape(rows, columns, bits) @ 2.0 ** np.arange(bits)
    rest = io.BytesIO(data[end:])

    def read(dtype, *shape):
        dtype = getattr(torch, dtype)
        raw = bytearray(rest.read(math.prod(shape) * dtype.itemsize))
        return torch.frombuffer(raw, dtype=dtype).double().view(shape)

    group = header["group"] or columns
    scaling = read(header["scale_dtype"], rows, -(-columns // group), 1 + header["offset"])
    scaling, codes = scaling[:, torch.arange(columns) // group], torch.tensor(codes)
    if header["offset"]:
        return codes * scaling[..., 0] + scaling[..., 1]
    weight = (codes - 2 ** (bits - 1)) * scaling[..., 0]
    if rank := header.get("rank"):
        down, up = (read(header["factor_dtype"], rank, side) for side in (columns, rows))
        weight += up.T @ down
    if "rotation" in header:
        run, _, _ = header["rotation"]
        signs = torch.tensor([(-1) ** (i & i >> 1).bit_count() for i in range(run)])
        matrix = torch.tensor(hadamard(run) / run**0.5) * signs
        for first in [columns - run] * bool(columns % run) + [*range(0, columns - run + 1, run)]:
            weight[:, first : first + run] = weight[:, first : first + run] @ matrix
    return weight * read("bfloat16", columns) if header.get("column_scales") else weight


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


def test_plain_int8_leaves_a_model_of_the_first_format_as_it_is():
    model = bl.load(FOLDER, model=skeleton())
    weight = model.table.weight
    assert bl.quantize(model.table).weight is weight
    assert str(weight._qweight._header.format) == "int8 per row"


def plain_int8_skeleton():
    layers = {"head": nn.Linear(290, 16), "scaled": nn.Linear(40, 32), "first": nn.Conv2d(3, 2, 2)}
    return nn.ModuleDict(layers)


def test_plain_int8_of_the_second_format_loads_to_the_values_that_its_description_gives():
    folder = FOLDER.with_name("format_2")
    model = bl.load(folder, model=plain_int8_skeleton())
    stored = load_file(folder / "model.safetensors")
    assert [str(layer.weight._qweight._header.format) for layer in model.values()] == [
        "int8 in groups of 256, Hadamard 256, rank 1, column scales",
        "int8 in groups of 256, Hadamard 32, column scales",
        "int12 per row",
    ]
    for name, layer in model.items():
        expected = decode(stored[f"{name}.weight"].tobytes())
        assert error(layer.weight._qweight.dequantize(), expected) < 1e-6
