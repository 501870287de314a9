import copy
import mmap
import re
from pathlib import Path

import pytest
import torch

import bitlathe as bl
from bitlathe.formats.huge_pages import HUGE_PAGE


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists() or not hasattr(mmap, "MADV_HUGEPAGE"),
    reason="this system has no transparent huge pages",
)
def test_a_large_weight_asks_for_huge_pages_and_is_a_tensor_like_any_other():
    weight = bl.QWeight.from_float(torch.randn(2100, 1024), bl.Scheme("int8", hadamard=False))
    start = weight._buffer.data_ptr()
    mapping = re.search(rf"^{start:x}-(\w+) .*?VmFlags:(.*?)$", _mappings(), re.S | re.M)
    assert start % HUGE_PAGE == 0 and int(mapping[1], 16) == start + HUGE_PAGE
    assert "hg" in mapping[2].split()
    assert weight._buffer.untyped_storage().nbytes() == weight._buffer.numel()
    assert torch.equal(copy.deepcopy(weight)._buffer, weight._buffer.share_memory_())


def _mappings():
    return Path("/proc/self/smaps").read_text()
