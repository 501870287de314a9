"""The arguments of torch's convolutions, checked, and the sizes that follow from them."""

from collections.abc import Sequence
from typing import NamedTuple

from bitlathe.kernels.problems.geometry import PADDING_MODES, Axis, Geometry, by

Sizes = int | Sequence[int]  # one for all spatial axes, or one for each
LARGEST_SETTING = 2**31 - 1


class Settings(NamedTuple):
    """Each tuple has an entry for every spatial axis."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]  # of a transposed convolution: its padding less its output_padding
    dilation: tuple[int, ...]
    groups: int
    transposed: bool = False
    padding_mode: str = "zeros"

    @classmethod
    def of(
        cls, taps: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int
    ) -> "Settings":
        rank = len(taps)
        stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
        if not isinstance(padding, str):
            before = after = per_axis("padding", padding, rank, least=0)
        elif padding == "valid":
            before = after = (0,) * rank
        elif padding != "same":
            raise ValueError(f"padding must be 'same', 'valid' or numbers, not {padding!r}")
        elif max(stride) > 1:
            raise ValueError(f"padding='same' needs stride 1, not {by(stride)}")
        else:
            totals = [(size - 1) * step for size, step in zip(taps, dilation, strict=True)]
            before, after = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
        return cls(tuple(taps), stride, before, after, dilation, per_axis("groups", groups, 1)[0])

    def transpose(self, output_padding: Sizes) -> "Settings":
        extra = per_axis("output_padding", output_padding, len(self.taps), least=0)
        if any(n >= max(a, b) for n, a, b in zip(extra, self.stride, self.dilation, strict=True)):
            raise ValueError(f"output_padding {by(extra)} must be less than stride or dilation")
        after = tuple(edge - more for edge, more in zip(self.before, extra, strict=True))
        return Settings(
            self.taps, self.stride, self.before, after, self.dilation, self.groups, True
        )

    @property
    def output_padding(self) -> list[int]:
        return [before - after for before, after in zip(self.before, self.after, strict=True)]

    def geometry(self, shape: Sequence[int], inputs: int, outputs: int) -> Geometry:
        """For an image `[N, C, *space]`, and a filter with that many channels in each group."""
        batch, channels, *space = shape
        if channels != self.groups * inputs:
            expected = self.groups * inputs
            raise ValueError(f"the input has {channels} channels; the filter needs {expected}")
        if self.padding_mode not in PADDING_MODES:
            raise ValueError(f"padding_mode is {self.padding_mode!r}, none of {PADDING_MODES}")
        axes = tuple(self._axis(index, size) for index, size in enumerate(space))
        if any(axis.size < 1 or axis.outputs < 1 for axis in axes):
            raise ValueError(
                f"the input is {by(tuple(space))}, too small for a filter of {by(self.taps)} with "
                f"dilation {by(self.dilation)} and padding {by(self.before)}"
            )
        return Geometry(
            batch, self.groups, inputs, outputs, axes, self.padding_mode, self.transposed
        )

    def _axis(self, index: int, size: int) -> Axis:
        taps, stride, before, after, dilation = (field[index] for field in self[:5])
        reach = (taps - 1) * dilation + 1
        widest = {"reflect": size - 1, "circular": size}.get(self.padding_mode)
        if widest is not None and max(before, after) > widest:
            raise ValueError(
                f"{self.padding_mode} padding of {max(before, after)} is too wide "
                f"for an input of {size}"
            )
        if self.transposed:
            outputs = (size - 1) * stride + reach - before - after
        else:
            outputs = (size + before + after - reach) // stride + 1
        return Axis(size, outputs, taps, stride, dilation, before)


def per_axis(name: str, sizes: Sizes, rank: int, least: int = 1) -> tuple[int, ...]:
    if type(sizes) is int and least <= sizes <= LARGEST_SETTING:
        return (sizes,) * rank
    each = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    whole = all(hasattr(n, "__index__") and least <= n <= LARGEST_SETTING for n in each)
    if not whole or len(each) not in (1, rank):
        several = f", or {rank} of them" if rank > 1 else ""
        raise ValueError(
            f"{name} must be a whole number from {least} to {LARGEST_SETTING}{several}, "
            f"not {sizes!r}"
        )
    return tuple(int(n) for n in each) * (rank // len(each))
