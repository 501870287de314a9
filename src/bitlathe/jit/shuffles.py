"""Rearranging several vectors at once."""

from collections.abc import Callable, Sequence

from bitlathe.jit.values import Value

_ZIP_BITS = 128  # wider registers zip each such part by itself, and crossing parts is slow


def interleaved(rows: Sequence[Value]) -> Value:
    """Every row's first lane, then every row's second, and so on."""
    lanes, joined = rows[0].lanes, rows[0].builder.join(rows)
    return joined.shuffle(lane + row * lanes for lane in range(lanes) for row in range(len(rows)))


def transposed(rows: Sequence[Value]) -> list[Value]:
    """A power of two of rows. Wider rows hold several squares side by side, each transposed."""
    side = len(rows)
    if side > 1 and side * rows[0].type.bits > _ZIP_BITS:
        half, lanes = side // 2, rows[0].lanes
        # Transpose the four quarters, then trade the top right for the bottom left.
        pairs = list(zip(transposed(rows[:half]), transposed(rows[half:]), strict=True))
        upper = [lanes + lane - half if lane & half else lane for lane in range(lanes)]
        lower = [lane + half for lane in upper]
        return [top.shuffle(picks, bottom) for picks in (upper, lower) for top, bottom in pairs]
    for _ in range(side.bit_length() - 1):
        pairs = list(zip(rows[: side // 2], rows[side // 2 :], strict=True))
        rows = [_zipped(a, b, side, first) for a, b in pairs for first in (0, side // 2)]
    return list(rows)


def reduced(rows: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """A lane for each of a power of two of rows: what `Builder.reduce` makes of it, bit for bit.

    Every step halves all rows and packs two vectors into one, so it wastes no lanes.
    """
    half = rows[0].lanes
    while half := half // 2:
        pairs = zip(rows[::2], rows[1::2], strict=True) if len(rows) > 1 else [(rows[0], None)]
        lanes = range(rows[0].lanes * min(len(rows), 2))
        halves = [[lane for lane in lanes if lane & half == side] for side in (0, half)]
        rows = [combine(*(a.shuffle(picks, b) for picks in halves)) for a, b in pairs]
    return rows[0]


def _zipped(a: Value, b: Value, side: int, first: int) -> Value:
    """From each run of `side` lanes, the half that starts at `first`, of `a` and `b` in turn."""
    lanes = (run + lane for run in range(first, a.lanes, side) for lane in range(side // 2))
    return a.shuffle((lane + source for lane in lanes for source in (0, a.lanes)), b)
