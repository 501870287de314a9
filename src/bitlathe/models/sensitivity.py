"""How much a model's output suffers from noise in each weight."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat.torch import tree_leaves
from bitlathe.models.batches import Batch, call
from bitlathe.models.calibration import evaluating
from bitlathe.models.sites import Site

_BATCHES = 4  # each costs a backward pass, and more would barely change the ranking


def measured(
    model: nn.Module, sites: Sequence[Site], batches: Sequence[Batch]
) -> dict[Site, float]:
    """The output's loss for each unit of a weight's summed squared error, up to one factor.

    That is the mean square of the gradient along a random direction of the output. Each gradient
    is dropped as soon as it is summed. Weights that no gradient reaches are left out.
    """
    totals: dict[Site, float] = {}

    def note(site: Site, weight: Tensor) -> None:
        assert weight.grad is not None
        totals[site] = totals.get(site, 0.0) + float(weight.grad.to_dense().float().square().mean())
        weight.grad = None

    leaves = {site: value for site in sites if (value := site.main.value()).is_leaf}
    if any(weight.is_inference() for weight in leaves.values()):
        return {}
    generator = torch.Generator("cpu").manual_seed(0)
    with evaluating(model), torch.enable_grad(), ExitStack() as stack:
        for site, weight in leaves.items():
            stack.callback(setattr, weight, "grad", weight.grad)
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_().grad = None
            stack.callback(weight.register_post_accumulate_grad_hook(partial(note, site)).remove)
        for batch in batches[:: -(-len(batches) // _BATCHES)]:
            if (probe := _probe(call(model, batch), generator)) is not None:
                probe.backward(inputs=list(leaves.values()))
    return {site: total for site, total in totals.items() if 0 < total < float("inf")}


def _probe(outputs: Any, generator: torch.Generator) -> Tensor | None:
    """For logits, the likelihood of labels drawn from them, whose curvature is that of the KL."""
    logits = getattr(outputs, "logits", None)
    if isinstance(logits, Tensor) and logits.requires_grad and logits.shape[-1] > 1:
        scores = logits.flatten(0, -2).float().log_softmax(-1)
        draws = torch.rand(len(scores), 1, generator=generator, device="cpu").to(scores.device)
        labels = torch.searchsorted(scores.detach().exp().cumsum_(-1), draws)
        return scores.gather(-1, labels.clamp_(max=scores.shape[-1] - 1)).sum()
    for output in tree_leaves(outputs):
        if isinstance(output, Tensor) and output.requires_grad:
            direction = torch.randn(output.shape, generator=generator, device="cpu")
            return (output * direction.to(output)).sum()
    return None
