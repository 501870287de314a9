"""Images and filters whose channels lie in blocks of 4 or 8.

    image       [N, C/P, H, W, P]
    dense       [OC/P, IC/P, FH, FW, P, P]        the last two are (input, output); dot swaps them
    grouped     [G, OCg/P, ICg/P, FH, FW, P, P]
    depthwise   [G/P, 1, 1, FH, FW, P]
    hybrid      [OC/P, FH, FW, IC, P]             for a plain image in, and a blocked one out

A *plain* filter is torch's `[OC, ICg, FH, FW]`.
"""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, unflatten

Form = Literal["plain", "dense", "grouped", "depthwise", "hybrid"]


@dataclass(frozen=True)
class Layout:
    name: str
    block: int
    inputs_last: bool = False  # in a dense filter's block, as 4-way dot products take them

    def filter_shapes(self) -> dict[Form, str]:
        """For messages."""
        block = self.block
        if block == 1:
            return {"plain": "[OC, IC/groups, FH, FW]"}
        return {
            "dense": f"[OC/{block}, IC/{block}, FH, FW, {block}, {block}]",
            "grouped": f"[G, OCg/{block}, ICg/{block}, FH, FW, {block}, {block}]",
            "depthwise": f"[G/{block}, 1, 1, FH, FW, {block}]",
            "hybrid": f"[OC/{block}, FH, FW, IC, {block}]",
        }

    def image_shape(self, plain: tuple[int, ...]) -> tuple[int, ...]:
        batch, channels, *space = plain
        return plain if self.block == 1 else (batch, channels // self.block, *space, self.block)

    def block_image(self, image: Tensor) -> Tensor:
        if self.block == 1:
            return image
        return unflatten(image, 1, (image.shape[1] // self.block, self.block)).movedim(2, -1)

    def plain_image(self, image: Tensor) -> Tensor:
        return image if self.block == 1 else image.movedim(-1, 2).flatten(1, 2)

    def block_filter(self, plain: Tensor, form: Form, groups: int) -> Tensor:
        if form == "plain":
            return plain
        outputs = unflatten(plain, 0, (-1, self.block))
        if form == "hybrid":
            return outputs.permute(0, 3, 4, 2, 1)
        if form == "depthwise":
            return outputs.movedim(1, -1)[:, None]
        inner = (1, 3) if self.inputs_last else (3, 1)
        dense = unflatten(outputs, 2, (-1, self.block)).permute(0, 2, 4, 5, *inner)
        return dense if form == "dense" else unflatten(dense, 0, (groups, -1))

    def plain_filter(self, filter: Tensor, form: Form) -> Tensor:
        if form == "plain":
            return filter
        if form == "hybrid":
            return filter.permute(0, 4, 3, 1, 2).flatten(0, 1)
        if form == "depthwise":
            return filter[:, 0].movedim(-1, 1).flatten(0, 1)
        output, input = (4, 5) if self.inputs_last else (5, 4)
        return filter.flatten(0, -6).permute(0, output, 1, input, 2, 3).flatten(2, 3).flatten(0, 1)

    def form_of(self, shape: tuple[int, ...], groups: int) -> Form | None:
        """The form that a filter of this shape has, if any.

        One shape is both dense and depthwise, `[n, 1, 1, FH, P, P]`: `groups` settles it.
        """
        block, rank = self.block, len(shape)
        fits: dict[Form, bool] = {
            "plain": block == 1 and rank == 4,
            "dense": block > 1 and rank == 6 and shape[4:] == (block, block),
            "grouped": block > 1 and rank == 7 and shape[5:] == (block, block),
            "depthwise": block > 1 and rank == 6 and shape[1:3] + shape[5:] == (1, 1, block),
            "hybrid": block > 1 and rank == 5 and shape[4] == block,
        }
        forms = [form for form, fitting in fits.items() if fitting and 0 not in shape]
        return forms[0 if groups == 1 else -1] if forms else None


LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("nchw", 1),
        Layout("nchw44", 4),
        Layout("nchw44_dot", 4, inputs_last=True),
        Layout("nchw88", 8),
    )
}
