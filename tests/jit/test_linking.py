"""Code reaches its constants by 32-bit offsets, so the two must be mapped together."""

import mmap
import os
import sys

import numpy as np
import pytest

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.compiler import Module
from bitlathe.jit.targets import TARGETS
from bitlathe.jit.types import F32

ARGUMENTS = Arguments("values")


def scale_by_a_constant(v):
    values = ARGUMENTS.pointer(v, "values", F32)
    values.store(values.load() * 1.2345)


def address_of(region):
    return np.frombuffer(region, np.uint8).ctypes.data


def leave_one_free_page_far_from_the_rest():
    """As the gaps between a large model's tensors may. Returns the regions to keep."""

    def reserve(size):
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)

    gap, regions = reserve(mmap.PAGESIZE), [wall := reserve(5 << 30)]
    for size in (mmap.PAGESIZE << shift for shift in range(20, -1, -1)):
        while address_of(region := reserve(size)) > address_of(wall):
            regions.append(region)
        region.close()
    gap.close()
    return regions


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kernel_links_in_a_fragmented_address_space():
    module = Module.generate(TARGETS["portable"], {"scale": scale_by_a_constant})
    Module.generate(TARGETS["portable"], {"nothing": lambda v: None}).load()  # starts the linker
    if (child := os.fork()) == 0:  # LLVM aborts the process if an offset does not fit
        try:
            _regions = leave_one_free_page_far_from_the_rest()
            module.load()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
