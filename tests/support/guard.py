"""Tensors between pages that no one may touch, so that an overrun is a crash."""

import ctypes
import mmap

import torch

_PROT_NONE = 0
_libc = ctypes.CDLL(None)


def guarded(tensor, *, at="end"):
    """A contiguous copy of `tensor` whose `at` ("start" or "end") touches a forbidden page."""
    page, size = mmap.PAGESIZE, tensor.numel() * tensor.itemsize
    inner = -(-size // page) * page
    region = mmap.mmap(-1, inner + 2 * page)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    for offset in (0, page + inner):
        address = ctypes.c_void_p(whole.data_ptr() + offset)
        assert _libc.mprotect(address, ctypes.c_size_t(page), _PROT_NONE) == 0
    start = page if at == "start" else page + inner - size
    copy = torch.frombuffer(region, dtype=tensor.dtype, count=tensor.numel(), offset=start)
    return copy.view(tensor.shape).copy_(tensor)
