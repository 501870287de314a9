"""What plain `int8` or `int4` means for a weight, by its shape and by what it multiplies.

`fit/priors.py` adds what only the weight's values can tell. docs/schemes.md gives the reasons.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch

from bitlathe.formats.catalog import number_named
from bitlathe.formats.rotation import USUAL_RUN, Rotation
from bitlathe.formats.scale_blocks import MOST_GROUPS, ScaleBlock
from bitlathe.formats.weights import WeightFormat

# The narrow layers at the start of an image network cause most of its error and hold few of its
# weights. So a filter of at most this many weights gets this number format.
_SMALL_FILTERS = {1 << 14: "int12", 1 << 16: "int10"}
_FEWEST_CHANNELS = 16  # an input with fewer is taken for the picture itself

SUBSCALE_BITS = 6
_FEWEST_GROUPS = 4  # in a row; with fewer, a scale block saves little
_USUAL_GROUPS = 8  # in a scale block
_FEWEST_SCALED_ROWS = 128  # with fewer, columns differ too much by chance


@dataclass(frozen=True)
class Use:
    """What a weight multiplies: rows of activations, a recurrent cell's, or patches of an image."""

    kind: Literal["rows", "recurrent", "filter", "transposed filter"] = "rows"
    taps: tuple[int, ...] = ()
    is_dense_filter: bool = False  # a convolution's, and not a depthwise one's


ROWS = Use()


def default_format(int8: WeightFormat, shape: tuple[int, ...], use: Use) -> WeightFormat:
    """From int8 with a scale for each row."""
    columns, taps = shape[-1], math.prod(use.taps)
    # Filters with several taps have a cure of their own, in `fit/priors.py`, and need bytes for
    # Winograd's kernel. But with bytes the first layer would also round the picture to bytes.
    if (
        use.kind == "filter"
        and use.is_dense_filter
        and (taps == 1 or columns < _FEWEST_CHANNELS * taps)
    ):
        for most, name in _SMALL_FILTERS.items():
            if math.prod(shape) <= most:
                return replace(int8, number=number_named(name))
    if not meets_rows(use) or (rotation := Rotation.covering(columns)) is None:
        return int8
    # Activations get a scale for each run, so the weights can have one at almost no cost.
    return replace(int8, rotation=rotation, group=USUAL_RUN, scale_dtype=torch.bfloat16)


def with_subscales(narrow: WeightFormat, shape: tuple[int, ...], use: Use) -> WeightFormat:
    """At most 16 bits of scaling for each group where that can be done, or else the least.

    An outlier coarsens the subscales of its whole block, so short ones are safer. Beside column
    scales outliers are milder, and longer blocks save the room that those scales take.
    """
    rows, columns = shape[-2:]
    groups = narrow.records(columns)
    if groups < _FEWEST_GROUPS:
        return narrow
    # A layer with column scales cannot share its rounded inputs, and those that widen gain nothing.
    is_plain = narrow.is_plain and not narrow.static
    if is_plain and use.kind == "rows" and _FEWEST_SCALED_ROWS <= rows <= columns:
        room = groups - columns / rows
        block = _shortest_block(groups, 2 * _USUAL_GROUPS, room)
        if _slots(groups, block) <= room:
            return replace(narrow, scale_block=block, column_scales=True)
    return replace(narrow, scale_block=_shortest_block(groups, _USUAL_GROUPS, groups))


def _shortest_block(groups: int, fewest: int, room: float) -> ScaleBlock:
    """With which a row takes at most `room` slots, or else the fewest.

    A row's last block may be partly empty, which longer ones can avoid: 18 groups make two of 9.
    """
    lengths = range(min(groups, fewest), min(groups, MOST_GROUPS) + 1)
    blocks = (ScaleBlock("subscales", length, SUBSCALE_BITS) for length in lengths)
    return min(blocks, key=lambda block: max(_slots(groups, block), room))


def _slots(groups: int, block: ScaleBlock) -> int:
    return -(-groups // block.groups) * block.slots


def meets_rows(use: Use) -> bool:
    """Whether each input is rounded once and used once, so that rotating it costs little.

    Patches repeat each pixel for every tap, and a recurrent step is too short to hide the work.
    """
    return use.kind == "rows" or (use.kind == "filter" and math.prod(use.taps) == 1)
