"""Schemes, and their bytes in memory and in checkpoints."""

import json
import pickle
import struct
from dataclasses import replace

import pytest
import torch

import bitlathe as bl
from bitlathe.formats.canonical import deserialize, read_header, serialize
from bitlathe.formats.rotation import Rotation

REFINED = bl.Scheme("uint5", svd_rank=3, hadamard=True, codebook=True, group_size=24)


def restored(weight):
    return pickle.loads(pickle.dumps(weight))


def with_header(weight, **changes):
    data = weight._to_canonical()
    header, end = read_header(data)
    text = json.dumps(json.loads(header.to_json()) | changes).encode()
    start = bytearray(struct.pack("<4sHH", b"BLQW", 1, len(text)) + text)
    return torch.cat([torch.frombuffer(start, dtype=torch.uint8), data[end:-4]])  # no checksum


@pytest.mark.parametrize("bits", range(1, 17))
def test_bits_are_really_packed_and_come_back(bits):
    floats = torch.randn(32, 256)
    weight = bl.QWeight.from_float(floats, bl.Scheme(f"uint{bits}", group_size="row"))
    packed = floats.numel() * bits // 8 + 32 * 8
    assert weight.nbytes == packed
    assert packed < len(weight._to_canonical()) < packed + 400
    assert torch.equal(restored(weight)._buffer, weight._buffer)
    error = weight._layout.unpack(weight._buffer).values() - floats
    assert error.norm() < 2.2 * 2.0**-bits * floats.norm()


@pytest.mark.parametrize("scheme", [REFINED, bl.Scheme("fp11", group_size=7), bl.Scheme("nf4")])
def test_a_stack_of_odd_matrices_comes_back_and_splits(scheme):
    floats = torch.randn(2, 3, 19, 44)
    weight = bl.QWeight.from_float(floats, scheme)
    assert restored(weight).scheme == scheme
    assert torch.equal(restored(weight)._buffer, weight._buffer)
    assert torch.equal(
        weight._matrix(4)._buffer, bl.QWeight.from_float(floats[1, 1], scheme)._buffer
    )


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"weights": "fp8", "codebook": True}, "codebook"),
        ({"weights": "nf4", "codebook": True}, "codebook"),
        ({"weights": "uint12", "codebook": True}, "up to 8 bits"),
        ({"weights": "ufp4", "offset": False}, "needs an offset"),
        ({"weights": "int17"}, "int2 to int16"),
        ({"weights": "float8_e4m3"}, "did you mean 'float8_e4m3fn'"),
        ({"svd_rank": -1}, "svd_rank"),
        ({"svd_rank": True}, "svd_rank"),
        ({"hadamard": "yes"}, "hadamard"),
        ({"static": True, "matmul": "dequantize"}, "static"),
    ],
)
def test_an_impossible_scheme_is_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        bl.Scheme(**options)


def test_static_needs_calibration():
    with pytest.raises(ValueError, match="calibration"):
        bl.QWeight.from_float(torch.randn(4, 4), bl.Scheme(static=True))


@pytest.mark.parametrize(
    "changes",
    [
        {"rotation": [48, 2]},
        {"rotation": [8, 4]},
        {"rotation": [128, 2]},
        {"rotation": 4},
        {"rank": 4},
        {"rank": -3},
        {"codebook": "group"},
        {"codebook": "other"},
        {"static": True},
        {"factor_dtype": "int8"},
    ],
    ids=str,
)
def test_a_damaged_header_is_refused(changes):
    weight = bl.QWeight.from_float(torch.randn(8, 64), REFINED)
    deserialize(with_header(weight))
    with pytest.raises(ValueError, match="damaged|has the size"):
        deserialize(with_header(weight, **changes))


def test_numbers_that_no_fit_makes_are_refused():
    header, coded = deserialize(bl.QWeight.from_float(torch.randn(8, 8), "fp8")._to_canonical())
    with pytest.raises(ValueError, match="codes are damaged"):
        deserialize(serialize(header, replace(coded, codes=coded.codes | 0x7F)))
    header, coded = deserialize(bl.QWeight.from_float(torch.randn(8, 256), "int4")._to_canonical())
    coded.scaling[3, 0, header.format.scale_block.first_float] = -1  # a NaN
    with pytest.raises(ValueError, match="scales are damaged"):
        deserialize(serialize(header, coded))
    header, coded = deserialize(bl.QWeight.from_float(torch.randn(8, 8), REFINED)._to_canonical())
    coded.extras["ramps"][0, 3] = 3000
    with pytest.raises(ValueError, match="codebook is damaged"):
        deserialize(serialize(header, coded))


@pytest.mark.parametrize(
    ("columns", "run"), [(67, None), (66, None), (100, 4), (96, 32), (1536, 256)]
)
def test_a_rotation_is_the_kronecker_power_that_fits(columns, run):
    rotation = Rotation.fitting(columns)
    assert (rotation and rotation.run) == run
    if rotation:
        factor = torch.tensor([[1.0, 1], [1, -1]]) if run == 32 else 1 - 2 * torch.eye(4).flip(0)
        matrix = torch.ones(1, 1)
        while len(matrix) < run:
            matrix = torch.kron(matrix, factor)
        torch.testing.assert_close(rotation.apply(torch.eye(run)), matrix / run**0.5)


@pytest.mark.parametrize("scheme", ["int8", "int5"])
def test_packing_in_bands_gives_the_same_bytes(scheme, monkeypatch):
    weight = torch.randn(2, 53, 40)
    whole = bl.QWeight.from_float(weight, scheme)
    monkeypatch.setattr("bitlathe.formats.panels._PACKED_AT_ONCE", 1)
    assert torch.equal(bl.QWeight.from_float(weight, scheme)._buffer, whole._buffer)
