"""A kernel walks one batch axis. This folds the leading axes of operands into as few as can be."""

from collections.abc import Iterator, Sequence
from itertools import product

from bitlathe.kernels.problems.blas import Strided


def launches(operands: Sequence[Strided], rank: int) -> Iterator[tuple[int, list[list[int]]]]:
    """For each launch: how many instances, and each operand's [offset, batch stride, *strides].

    An instance is the last `rank` axes. Offsets are in bytes, from `data_ptr()`.
    """
    walks = [operand.walk() for operand in operands]
    axes: list[tuple[int, list[int]]] = []  # a size, and each operand's stride
    for axis, size in enumerate(operands[0].tensor.shape[:-rank]):
        steps = [strides[axis] for _, strides in walks]
        if axes and axes[-1][1] == [size * step for step in steps]:
            axes[-1] = (axes[-1][0] * size, steps)
        elif size > 1:
            axes.append((size, steps))
    *outer, (instances, batch_strides) = sorted(axes) or [(1, [0] * len(walks))]
    for position in product(*(range(size) for size, _ in outer)):
        places = []
        for which, (offset, strides) in enumerate(walks):
            for index, (_, steps) in zip(position, outer, strict=True):
                offset += index * steps[which] * operands[which].tensor.itemsize
            places.append([offset, batch_strides[which], *strides[-rank:]])
        yield instances, places
