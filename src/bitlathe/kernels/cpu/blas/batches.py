"""A kernel walks one batch axis: the longest. Any others take a launch for each position."""

from collections.abc import Iterator, Sequence
from itertools import product

from bitlathe.kernels.axes import Axis, merged_axes
from bitlathe.kernels.problems.blas import Strided


def launches(operands: Sequence[Strided], rank: int) -> Iterator[tuple[int, list[list[int]]]]:
    """For each launch: how many instances, and each operand's [offset, batch stride, *strides].

    An instance is the last `rank` axes. Offsets are in bytes, from `data_ptr()`.
    """
    walks = [operand.walk() for operand in operands]
    leading = (strides[:-rank] for _, strides in walks)
    axes = merged_axes(operands[0].tensor.shape[:-rank], *leading)
    *outer, (instances, batch_strides) = sorted(axes) or [Axis(1, (0,) * len(walks))]
    for position in product(*(range(size) for size, _ in outer)):
        places = []
        for which, (offset, strides) in enumerate(walks):
            for index, (_, steps) in zip(position, outer, strict=True):
                offset += index * steps[which] * operands[which].tensor.itemsize
            places.append([offset, batch_strides[which], *strides[-rank:]])
        yield instances, places
