"""A convolution's filter as the matrix that is quantized: `[all outputs, taps * a group's inputs]`.

The inputs of one tap lie together, as they do in a patch of a channels-last image.
"""

from collections.abc import Sequence

from torch import Tensor, unflatten


def filter_axes(rank: int, transposed: bool) -> tuple[int, ...]:
    """The order that puts torch's axes as outputs, taps, inputs."""
    return (1, *range(2, rank), 0) if transposed else (0, *range(2, rank), 1)


def groups_to_rows(permuted: Tensor, groups: int) -> Tensor:
    """A transposed filter counts its groups among the inputs. This moves them to the outputs."""
    return unflatten(permuted, -1, (groups, -1)).movedim(-2, 0).flatten(0, 1)


def groups_to_columns(rows: Tensor, groups: int) -> Tensor:
    """The inverse of `groups_to_rows`."""
    return unflatten(rows, 0, (groups, -1)).movedim(0, -2).flatten(-2)


def as_filter(matrix: Tensor, taps: Sequence[int], groups: int, transposed: bool) -> Tensor:
    """The weight that torch's convolutions take."""
    rows = unflatten(matrix, 1, (*taps, -1))
    return groups_to_columns(rows, groups).movedim(-1, 0) if transposed else rows.movedim(-1, 1)
