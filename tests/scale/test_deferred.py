import json
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

from bitlathe.models.checkpoints.deferred import Deferred, defer, read
from bitlathe.models.checkpoints.tensor_files import Pending, stored_in, write_tensors


@pytest.fixture
def pair(tmp_path):
    values = torch.randn(6, 4, 8).bfloat16()
    save_file({"x": values}, tmp_path / "file")
    return values, defer(stored_in(tmp_path / "file")["x"])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.float().transpose(1, 2).contiguous(),
        lambda x: x.transpose(0, -1),
        lambda x: torch.cat([torch.stack([x[0], x[3], x[1]])] * 2, dim=1),
        lambda x: torch.cat([x, -x]),
        lambda x: torch.stack([x, x + 1], dim=1),
        lambda x: x.chunk(2, dim=-1)[1].reshape(-1, 2),
    ],
)
def test_operators_wait_and_any_rows_can_be_read(pair, change):
    expected, deferred = map(change, pair)
    assert isinstance(deferred, Deferred)
    assert torch.equal(read(deferred), expected)
    assert torch.equal(read(deferred, slice(1, 3)), expected[1:3])


def test_writes_reach_views_and_not_earlier_results(pair):
    def use(x):
        doubled, view = x * 2, x.transpose(0, 1)
        x.data[2].zero_()
        view /= 4
        kept = x.clone()
        x.data = x + 1
        return x, view, doubled, kept

    for expected, actual in zip(*map(use, pair), strict=True):
        assert torch.equal(read(actual), expected)


def test_the_library_reads_what_is_written(tmp_path):
    tensors = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "wide": torch.randn(2, 3, dtype=torch.float64).T,
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 4),
        "flags": torch.tensor([True, False]),
    }
    pending = {k: Pending(v.dtype, tuple(v.shape), lambda v=v: [v]) for k, v in tensors.items()}
    write_tensors(tmp_path / "file", pending)
    ours = {key: stored.mapped() for key, stored in stored_in(tmp_path / "file").items()}
    for found in (ours, load_file(tmp_path / "file")):
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_a_file_from_before_headers_were_padded(tmp_path):
    header = json.dumps({"x": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]}}).encode()
    header += b" " * ((1 - len(header)) % 4)
    (tmp_path / "file").write_bytes(struct.pack(f"<Q{len(header)}s2f", len(header), header, 1, 2))
    assert stored_in(tmp_path / "file")["x"].mapped().tolist() == [[1, 2]]
