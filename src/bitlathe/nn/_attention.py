"""torch's attention on quantized weights.

Eager code keeps off torch's fused operators once it sees a tensor subclass. TorchDynamo does not,
and they would decode every weight, so they are spelled out here.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional

from bitlathe.compat.torch import FUSED_ATTENTION, FUSED_ENCODER_LAYER
from bitlathe.nn._weight import handles_function


@handles_function(functional.multi_head_attention_forward)
def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    """For strided inputs torch would expand the weight over the batch, which decodes it."""
    q = query.contiguous()
    k = q if key is query else key.contiguous()
    v = k if value is key else value.contiguous()
    return functional.multi_head_attention_forward(q, k, v, *args, **options)


@handles_function(FUSED_ATTENTION)
def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if query is not key or key is not value or query.is_nested:
        return NotImplemented
    x = query.transpose(0, 1)
    is_padding = mask_type == 1  # the other types are [length, length] and [batch, heads, ., .]
    mask = mask.flatten(0, 1) if mask is not None and mask.dim() == 4 else mask
    out, weights = _attention(
        *(x, x, x, width, heads, in_weight, in_bias, None, None, False, 0.0, out_weight, out_bias),
        training=False,
        key_padding_mask=mask if is_padding else None,
        attn_mask=None if is_padding else mask,
        need_weights=need_weights,
        average_attn_weights=average_attn_weights,
    )
    return out.transpose(0, 1).contiguous(), weights


@handles_function(FUSED_ENCODER_LAYER)
def _fused_encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Any:
    if x.is_nested or len(arguments) != 17:
        return NotImplemented
    projections, (gelu, norm_first, eps) = arguments[:4], arguments[4:7]
    norm1, norm2, up, down, (mask, mask_type) = (arguments[i : i + 2] for i in range(7, 17, 2))

    def attend(x: Tensor) -> Any:
        out, _ = _fused_attention(x, x, x, width, heads, *projections, mask, False, True, mask_type)
        return out

    def feed(x: Tensor) -> Tensor:
        activation = functional.gelu if gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, (gain, shift) in ((attend, norm1), (feed, norm2)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], gain, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], gain, shift, eps)
    return x
