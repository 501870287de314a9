import struct
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.formats.canonical import deserialize
from bitlathe.formats.checksum import checksum_of
from bitlathe.kernels.problems.linear import ChecksumProblem
from bitlathe.kernels.tables.repack import CHECKSUM


def as_documented(data):
    data += bytes(-len(data) % 4096)
    rows = list(struct.iter_unpack("<512Q", data))
    sums = [*map(sum, rows), *(sum(row[column] for row in rows) for column in range(512))]
    return zlib.crc32(b"".join(struct.pack("<Q", total % 2**64) for total in sums))


@given(st.lists(st.sampled_from([0, 1, 7, 4095, 4096, 4097, 9000, 300_000]), max_size=4))
def test_it_is_the_documented_one_however_the_bytes_are_cut(sizes):
    data = torch.randint(256, [sum(sizes)], dtype=torch.uint8)
    chunks = data.split(sizes) if sizes else []
    assert checksum_of(chunks) == as_documented(data.numpy().tobytes())


def test_the_generated_kernel_agrees(isa):
    choice, kernel = CHECKSUM.choose(ChecksumProblem("cpu"))
    assert choice.kernel == f"checksum.{isa}"
    data = torch.randint(256, [1_000_003], dtype=torch.uint8)
    for part in (data[:0], data[:4095], data[1:4097], data[3:]):
        assert kernel(part) == checksum_of([part])


def test_every_flipped_byte_of_a_weight_is_noticed():
    data = bl.QWeight.from_float(torch.randn(4, 40), "int4")._to_canonical()
    for index in range(len(data)):
        damaged = data.clone()
        damaged[index] ^= 1 << index % 8
        with pytest.raises(ValueError):
            deserialize(damaged)
