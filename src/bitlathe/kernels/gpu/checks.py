"""For each operator, what counts as a variant of its GPU kernel, and how to check one.

A product is checked with the real weights and shape but on random inputs, since the first real
ones may be zeros or hold NaN. A check waits for the card, so none runs inside a CUDA graph.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bitlathe.dispatch.cuda import OnCuda, is_capturing
from bitlathe.dispatch.probation import Declined, Disagreed, Probation
from bitlathe.formats.panels import Panels
from bitlathe.kernels.problems.conv import ConvKernel
from bitlathe.kernels.problems.elementwise import (
    ElementwiseCall,
    ElementwiseKernel,
    Grids,
    Layout,
    Shape,
)
from bitlathe.kernels.problems.linear import LinearCall, LinearKernel, LookupKernel

# Of the largest result. Rounding to bfloat16 costs a tenth of this, and a wrong tile far more.
_TOLERANCE = 0.03
_SAMPLED_ROWS = 32
_MOST_TOLD_APART = 512  # rows; from here on, every count runs the same code


def linear(needs: OnCuda, probation: Probation[LinearKernel]) -> LinearKernel:
    def bind(layout: Panels) -> LinearCall:
        bound = cache(lambda kernel: kernel(layout))

        def call(x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor, rows: int) -> None:
            def check(kernel: LinearKernel, reference: LinearKernel) -> None:
                inputs = _random(x.new_empty(max(rows, _SAMPLED_ROWS), layout.columns))
                shift = None if bias is None else _random(bias)
                found = _random(out.new_empty(rows, layout.rows))
                bound(kernel)(inputs[:rows], buffer, shift, found, rows)
                # Rows past the kernel's only show how large a result usually is.
                sampled = _spread(len(inputs))
                expected = out.new_empty(len(sampled), layout.rows)
                reference(layout)(inputs[sampled], buffer, shift, expected, len(sampled))
                shared = [row for row in sampled if row < rows]
                _require_close(found[shared], expected[: len(shared)], expected)

            count = (min(rows, _MOST_TOLD_APART) - 1).bit_length()
            variant = layout, count, bias is None
            _run(
                needs,
                probation,
                out,
                variant,
                check,
                lambda k: bound(k)(x, buffer, bias, out, rows),
            )

        return call

    return bind


def conv(needs: OnCuda, probation: Probation[ConvKernel]) -> ConvKernel:
    def call(x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor) -> None:
        def check(kernel: ConvKernel, reference: ConvKernel) -> None:
            image, found, expected = _random(x), _random(out), torch.empty_like(out)
            shift = None if bias is None else _random(bias)
            kernel(image, buffer, shift, found)
            reference(image, buffer, shift, expected)
            _require_close(found, expected, expected)

        _run(needs, probation, out, bias is None, check, lambda k: k(x, buffer, bias, out))

    return call


def lookup(needs: OnCuda, probation: Probation[LookupKernel]) -> LookupKernel:
    def call(layout: Panels, buffer: Tensor, indices: Tensor | None, out: Tensor) -> None:
        def check(kernel: LookupKernel, reference: LookupKernel) -> None:
            matrix = Panels(layout.format, layout.shape[-2:])  # the last of a stack
            own, sampled = buffer.view(layout.matrices, -1)[-1], _spread(layout.rows)
            rows = torch.tensor(sampled, device=out.device)
            expected = out.new_empty(len(sampled), layout.columns)
            reference(matrix, own, rows, expected)
            if indices is None:
                kernel(layout, buffer, None, out.zero_())
                found = out.view(layout.matrices, -1, layout.columns)[-1, rows]
            else:
                kernel(matrix, own, rows, found := torch.zeros_like(expected))
            _require_close(found, expected, expected)

        variant = layout, indices is None
        _run(needs, probation, out, variant, check, lambda k: k(layout, buffer, indices, out))

    return call


def elementwise(needs: OnCuda, probation: Probation[ElementwiseKernel]) -> ElementwiseKernel:
    def bind(layouts: Sequence[Layout], shape: Shape) -> ElementwiseCall:
        bound = cache(lambda kernel: kernel(layouts, shape))
        broadcasts = tuple(tuple(map(bool, each.stretched(len(shape)))) for each in layouts)

        def call(inputs: Sequence[Tensor], out: Tensor, grids: Grids) -> None:
            def check(kernel: ElementwiseKernel, reference: ElementwiseKernel) -> None:
                found, expected = torch.zeros_like(out), torch.zeros_like(out)
                bound(kernel)(inputs, found, grids)
                reference(layouts, shape)(inputs, expected, grids)
                # Near a tie or a step, float32 may land on the other side from the reference.
                _require_close(found, expected, expected, spared=1 + out.numel() // 100)

            _run(needs, probation, out, broadcasts, check, lambda k: bound(k)(inputs, out, grids))

        return call

    return bind


def _run(
    needs: OnCuda,
    probation: Probation[Any],
    out: Tensor,
    variant: Hashable,
    check: Callable[[Any, Any], None],
    apply: Callable[[Any], None],
) -> None:
    """Cards may differ, so a variant is one on each of them."""

    def check_on_the_card(kernel: Any, reference: Any) -> bool:
        if reason := needs.card_objection(out.device):
            raise Declined(reason)
        if is_capturing(out.device):
            return False
        with torch.no_grad():
            check(kernel, reference)
        return True

    probation.run((variant, out.device), apply, check_on_the_card)


def _random(like: Tensor) -> Tensor:
    """With a generator of its own, so that the program's random numbers stay the same."""
    return torch.empty_like(like).normal_(generator=torch.Generator(like.device).manual_seed(0))


def _spread(count: int) -> list[int]:
    """Some of `range(count)`, with the first and the last."""
    return sorted({step * (count - 1) // (_SAMPLED_ROWS - 1) for step in range(_SAMPLED_ROWS)})


def _require_close(found: Tensor, expected: Tensor, usual: Tensor, spared: int = 0) -> None:
    """Codes may also differ by one. Where the reference is not finite, anything will do."""
    slack = 0 if found.is_floating_point() or found.dtype == torch.bool else 1
    largest = usual.float().nan_to_num(0, 0, 0).abs().max()
    close = (found.float() - expected.float()).abs() <= _TOLERANCE * largest + slack
    if int((expected.isfinite() & ~close).sum()) > spared:
        raise Disagreed("it disagreed with the reference kernel")
