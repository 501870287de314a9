import weakref

import torch

from bitlathe.graph.recycling import Recycler


def test_a_block_is_used_again_only_once_nothing_sees_it():
    recycler = Recycler()
    first = recycler.allocate(0, 100_000, torch.float32).fill_(1)
    address, view = first.data_ptr(), first[5:]
    del first
    second = recycler.allocate(0, 100_100, torch.float32).fill_(2)
    assert second.data_ptr() != address and (view == 1).all()
    del view
    third = recycler.allocate(0, 100_200, torch.float32)
    assert third.data_ptr() == address and third.untyped_storage().nbytes() == third.nbytes
    spares = weakref.ref(recycler._spares())
    del second, third
    assert spares() is None
