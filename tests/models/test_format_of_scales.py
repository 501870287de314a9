"""`format_2_scales/` has each kind of scale that came with version 2. It must load unchanged."""

import json
import struct
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import nn

import bitlathe as bl
from support.scale_kinds import SCALE_KINDS

FOLDER = Path(__file__).with_name("format_2_scales")
LEVELS = {
    "uint4": range(16),
    "float4_e2m1fn": [sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)],
    "iq4_nl": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


def skeleton():
    return nn.ModuleDict({name: nn.Linear(330, 3, bias=False) for name in SCALE_KINDS})


def fields(data, bits, count):
    number = int.from_bytes(data, "little")
    return [number >> bits * index & (1 << bits) - 1 for index in range(count)]


def scaling_in_block(take, header):
    kind, groups, bits = header["scale_block"]
    each = 2 if kind == "subscales" and header["offset"] else 1
    integers = fields(take(-(-groups * each * bits // 16) * 2), bits, groups * each)
    if kind == "minifloats":
        (d,) = struct.unpack("<f", take(4))
        return [(d * (s % 8 + 8 * (s > 7)) * 2.0 ** (max(s // 8, 1) - 10), 0) for s in integers]
    floats = np.frombuffer(take(2 * (each if kind == "subscales" else groups)), "<f2").tolist()
    if kind == "zero_points":
        return [(d, -d * z) for d, z in zip(floats, integers, strict=True)]
    if each == 1:
        return [(floats[0] * (s - 2 ** (bits - 1)), 0) for s in integers]
    return [(floats[0] * s, floats[1] * m) for s, m in np.reshape(integers, (-1, 2))]


def decode(data):
    """A reader written from docs/checkpoints.md alone."""
    stream = iter(data)

    def take(size):
        return bytes(next(stream) for _ in range(size))

    header = json.loads(take(struct.unpack("<4sHH", take(8))[2]))
    rows, columns = header["shape"]
    codes = [fields(take(-(-columns // 2)), 4, columns) for _ in range(rows)]
    values = np.zeros((rows, columns))
    for row in range(rows):
        scaling = []
        while len(scaling) * header["group"] < columns:
            is_block = "scale_block" in header
            scaling += (
                scaling_in_block(take, header) if is_block else [(2.0 ** (take(1)[0] - 127), 0)]
            )
        for column, code in enumerate(codes[row]):
            scale, offset = scaling[column // header["group"]]
            values[row, column] = LEVELS[header["number"]][code] * scale + offset
    if header.get("permuted"):
        values[:, np.frombuffer(take(4 * columns), "<i4")] = values.copy()
    return torch.tensor(values, dtype=torch.float32)


def test_each_kind_loads_to_the_values_that_its_description_gives():
    model, stored = bl.load(FOLDER, model=skeleton()), load_file(FOLDER / "model.safetensors")
    for name, layer in model.items():
        assert layer.weight._qweight._header.format == SCALE_KINDS[name]
        with bl.limit_isa("reference"):
            found = layer.weight.dequantize()
        torch.testing.assert_close(found, decode(stored[f"{name}.weight"].tobytes()))
