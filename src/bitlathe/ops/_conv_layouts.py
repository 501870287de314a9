"""Converting images and filters to and from the layouts of `conv2d`."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from bitlathe.formats.blocked import LAYOUTS, Form, Layout
from bitlathe.formats.names import look_up
from bitlathe.ops._arrays import require_dense
from bitlathe.ops._conv_settings import per_axis
from bitlathe.ops._qtensor import QTensor

Operand = TypeVar("Operand", Tensor, QTensor)
Shape = tuple[int, ...]


def to_layout(x: Operand, layout: str) -> Operand:
    """An image `[N, C, H, W]` as `[N, C/P, H, W, P]`, where P is the layout's block."""
    own = look_up("layout", layout, LAYOUTS)
    shape = numbers_of("image", x).shape
    if len(shape) != 4 or shape[1] % own.block:
        raise ValueError(
            f"the image has shape {list(shape)}; {layout} needs [N, C, H, W] "
            f"with C a multiple of {own.block}"
        )
    return _rearranged(x, own.block_image)


def from_layout(x: Operand, layout: str) -> Operand:
    """The inverse of `to_layout`."""
    own = look_up("layout", layout, LAYOUTS)
    plain_shape("image", numbers_of("image", x).shape, own)
    return _rearranged(x, own.plain_image)


def filter_to_layout(
    w: Operand, layout: str, groups: int = 1, hybrid: bool | None = None
) -> Operand:
    """torch's filter `[OC, IC/groups, FH, FW]` in the form that `conv2d` takes in this layout.

    A hybrid filter reads a plain image. That is the default where the inputs fill no whole blocks.
    """
    own, (groups,) = look_up("layout", layout, LAYOUTS), per_axis("groups", groups, 1)
    shape, block = numbers_of("filter", w).shape, own.block
    if len(shape) != 4 or 0 in shape or shape[0] % groups:
        raise ValueError(
            f"the filter has shape {list(shape)}; it must be [OC, IC/groups, FH, FW] "
            f"with OC a multiple of groups={groups}"
        )
    outputs, inputs = shape[0] // groups, shape[1]
    form: Form
    if block == 1:
        form, blocked = "plain", {}
    elif hybrid or (hybrid is None and groups == 1 and inputs % block):
        form, blocked = "hybrid", {"outputs": shape[0]}
    elif groups > 1 and inputs == outputs == 1:
        form, blocked = "depthwise", {"channels": groups}
    else:
        form = "grouped" if groups > 1 else "dense"
        blocked = {"outputs in a group": outputs, "inputs in a group": inputs}
    for name, count in blocked.items():
        if count % block:
            raise ValueError(f"the filter has {count} {name}; {layout} needs a multiple of {block}")
    return _rearranged(w, lambda plain: own.block_filter(plain, form, groups))


def filter_from_layout(w: Operand, layout: str, groups: int = 1) -> Operand:
    """The inverse of `filter_to_layout`."""
    own = look_up("layout", layout, LAYOUTS)
    form = filter_form(numbers_of("filter", w).shape, own, groups)
    return _rearranged(w, lambda blocked: own.plain_filter(blocked, form))


def numbers_of(role: str, operand: object) -> Tensor:
    return operand.codes if isinstance(operand, QTensor) else require_dense(f"the {role}", operand)


def plain_shape(role: str, image: Shape, layout: Layout) -> Shape:
    """`[N, C, H, W]` of an image that must be in this layout."""
    block = layout.block
    if len(image) < 4 or image[4:] != ((block,) if block > 1 else ()):
        expected = f"[N, C/{block}, H, W, {block}]" if block > 1 else "[N, C, H, W]"
        raise ValueError(f"the {role} has shape {list(image)}; {layout.name} needs {expected}")
    batch, blocks, height, width = image[:4]
    return batch, blocks * block, height, width


def filter_form(filter: Shape, layout: Layout, groups: int) -> Form:
    form = layout.form_of(filter, groups)
    if form is None:
        forms = ", or ".join(f"{shape} ({name})" for name, shape in layout.filter_shapes().items())
        raise ValueError(f"the filter has shape {list(filter)}; {layout.name} needs {forms}")
    return form


def _rearranged(operand: Operand, rearrange: Callable[[Tensor], Tensor]) -> Operand:
    if isinstance(operand, QTensor):
        return QTensor(rearrange(operand.codes).contiguous(), operand.qtype)
    return rearrange(operand).contiguous()
