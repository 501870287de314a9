"""A 2-D convolution of plain or quantized tensors, in channel-blocked layouts too."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from bitlathe.dispatch import UnsupportedError, record
from bitlathe.formats.blocked import LAYOUTS, Form, Layout
from bitlathe.formats.names import dtype_name, look_up
from bitlathe.kernels.problems.conv import ACTIVATIONS, RESULTS, Conv2dProblem, Scales
from bitlathe.kernels.problems.geometry import Geometry, by
from bitlathe.kernels.reference.conv2d import convolve
from bitlathe.kernels.tables.conv2d import CONV2D
from bitlathe.ops._conv_layouts import Shape, filter_form, numbers_of, plain_shape
from bitlathe.ops._conv_settings import Settings, Sizes, per_axis
from bitlathe.ops._operands import is_observed, is_plain, require_device
from bitlathe.ops._qtensor import QTensor, QType, grid_of

# The bias scale may miss the product of the others by the smaller of these.
_SCALE_GAP, _RELATIVE_SCALE_GAP = 1e-6, 1e-3


def conv2d(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | QTensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: str = "identity",
    layout: str = "nchw",
    flip: bool = False,
    out_type: QType | None = None,
) -> Any:
    """`activation(x * w + bias)`, with all operands and the result in the shapes of `layout`.

    Floats give their own type, qint8 `QTensor`s a `QTensor` of `out_type`, and plain int8 gives
    int16, which wraps. A plain image with a hybrid filter gives a blocked result.

    Args:
        bias: One value for each output channel, or for each output element.
        activation: `"identity"`, `"relu"`, `"h_swish"` or `"sigmoid"`.
        layout: `"nchw"`, `"nchw44"`, `"nchw44_dot"` or `"nchw88"`.
        flip: Reverse the filter along both axes, for a true convolution.
    """
    image, filter = numbers_of("input", x).contiguous(), numbers_of("filter", w).contiguous()
    shift = None if bias is None else numbers_of("bias", bias).contiguous()
    type, scales = _common_type(x, w, bias), _scales(x, w, bias, out_type)
    for role, tensor in (("input", image), ("bias", shift)):
        if tensor is not None:
            require_device(role, tensor, filter.device)
    look_up("layout", layout, LAYOUTS)
    look_up("activation", activation, dict.fromkeys(ACTIVATIONS))
    sizes = (
        per_axis("stride", stride, 2),
        per_axis("padding", padding, 2, least=0),
        per_axis("dilation", dilation, 2),
        per_axis("groups", groups, 1)[0],
    )
    shapes = image.shape, filter.shape, None if shift is None else shift.shape
    place = _place(image, filter, shift)
    problem = _describe(*shapes, sizes, layout, type, activation, bool(flip), place)
    tensors = image, filter, shift
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        out = _Recorded.apply(problem, scales, *tensors)  # type: ignore[no-untyped-call]
    else:
        out = _run(problem, scales, *tensors)
    return out if out_type is None else QTensor(out, out_type)


@lru_cache(maxsize=1024)
def _describe(
    image: Shape,
    filter: Shape,
    bias: Shape | None,
    sizes: tuple[Shape, Shape, Shape, int],
    layout: str,
    type: str,
    activation: str,
    flip: bool,
    place: str,
) -> Conv2dProblem:
    own = LAYOUTS[layout]
    form = filter_form(filter, own, groups=sizes[-1])
    plain = own.plain_filter(torch.empty(filter, device="meta"), form).shape
    geometry = _geometry(image, filter, plain, own, form, Settings.of(plain[2:], *sizes))
    full_bias = bias is not None and _is_full_bias(bias, own, geometry)
    return Conv2dProblem(geometry, layout, form, filter, type, activation, flip, full_bias, place)


def _run(problem: Conv2dProblem, scales: Scales, x: Any, filter: Any, bias: Any) -> Tensor:
    choice, kernel = CONV2D.choose(problem)
    record(choice)
    shape = problem.layouts[1].image_shape(problem.geometry.output_shape)
    out: Tensor = x.new_empty(shape, dtype=RESULTS[problem.type][0])
    if shape[0]:
        kernel(x, filter, bias, out, scales)
    return out


class _Recorded(Function):
    """The backward pass is that of the reference."""

    @staticmethod
    def forward(ctx: Any, problem: Conv2dProblem, scales: Scales, *tensors: Any) -> Tensor:
        ctx.problem = problem
        ctx.save_for_backward(*tensors)
        return _run(problem, scales, *tensors)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, filter, bias), needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        wanted = [tensor for tensor, need in zip((x, filter, bias), needed, strict=True) if need]
        again = torch.is_grad_enabled()  # a second derivative is wanted
        with torch.enable_grad():
            out = convolve(ctx.problem, x, filter, bias, Scales())
        gradients = iter(torch.autograd.grad(out, wanted, dy.to(out.dtype), create_graph=again))
        return None, None, *(next(gradients) if need else None for need in needed)


def _place(*tensors: Tensor | None) -> str:
    """The device; but generated code cannot read what has no memory, or is being traced."""
    present = [tensor for tensor in tensors if tensor is not None]
    device = present[0].device.type
    readable = not is_observed() and all(is_plain(t) or not t.numel() for t in present)
    return device if readable else f"{device} without plain memory"


def _type_name(operand: Tensor | QTensor) -> str:
    return operand.qtype.dtype if isinstance(operand, QTensor) else dtype_name(operand.dtype)


def _common_type(x: Tensor | QTensor, w: Tensor | QTensor, bias: Tensor | QTensor | None) -> str:
    type = _type_name(x)
    if type not in RESULTS:
        raise UnsupportedError(f"the input is {type}; conv2d takes {', '.join(RESULTS)}")
    if _type_name(w) != type:
        raise UnsupportedError(f"the filter is {_type_name(w)}; like the input, it must be {type}")
    needed = "qint32" if type == "qint8" else dtype_name(RESULTS[type][1])
    if bias is not None and _type_name(bias) != needed:
        raise UnsupportedError(f"the bias is {_type_name(bias)}; with {type} it must be {needed}")
    return type


def _scales(x: object, w: object, bias: object, out_type: QType | None) -> Scales:
    if not (isinstance(x, QTensor) and isinstance(w, QTensor)):
        if out_type is not None:
            raise UnsupportedError("out_type is for a qint8 input and filter; these are plain")
        return Scales()
    output = grid_of("out_type", out_type)
    if output.codes.name != "qint8":
        raise UnsupportedError(f"out_type is {output.codes}; it must be qint8")
    expected = _product(x.qtype.scale, w.qtype.scale)
    given = bias.qtype.scale if isinstance(bias, QTensor) else expected
    if abs(given - expected) >= min(_SCALE_GAP, _RELATIVE_SCALE_GAP * expected):
        raise ValueError(
            f"the bias scale is {given:.9g}; it must be the input's scale times the filter's, "
            f"{expected:.9g}"
        )
    return Scales(given, output.scale)


@lru_cache(maxsize=1024)
def _product(a: float, b: float) -> float:
    return QType("qint32", a * b).scale  # rounded to float32, and checked


def _geometry(
    image: Shape, filter: Shape, plain: Shape, layout: Layout, form: Form, settings: Settings
) -> Geometry:
    (outputs, inputs), groups = plain[:2], settings.groups
    described = f"the {form} filter has shape {list(filter)}"
    own_groups = {"dense": 1, "grouped": filter[0], "depthwise": outputs}.get(form, groups)
    if groups != own_groups:
        raise ValueError(f"{described}, so groups must be {own_groups}, not {groups}")
    if outputs % groups:
        raise ValueError(
            f"{described}; its {outputs} outputs must be a multiple of groups={groups}"
        )
    if form == "hybrid" and len(image) != 4:
        raise ValueError(f"the input has shape {list(image)}; a hybrid filter needs [N, C, H, W]")
    if form not in ("plain", "hybrid") and max(settings.dilation) > 1:
        raise ValueError(f"dilation is {by(settings.dilation)}; {layout.name} allows only 1")
    shape = plain_shape("input", image, LAYOUTS["nchw"] if form == "hybrid" else layout)
    return settings.geometry(shape, inputs, outputs // groups)


def _is_full_bias(bias: Shape, layout: Layout, geometry: Geometry) -> bool:
    channels = geometry.output_shape[1]
    per_channel, full = map(layout.image_shape, ((1, channels, 1, 1), geometry.output_shape))
    if bias not in ((channels,), per_channel, full):
        raise ValueError(
            f"the bias has shape {list(bias)}; it must be [{channels}] or "
            f"{list(per_channel)} for each channel, or the output's {list(full)}"
        )
    return bias not in ((channels,), per_channel)
