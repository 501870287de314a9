"""From nodes to steps: a kernel, and the slots of its argument block."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from bitlathe.graph import nodes
from bitlathe.graph.sizes import THREADS, size_of
from bitlathe.graph.steps import attention, bands, late, layers, loops, low_rank
from bitlathe.graph.views import View
from bitlathe.kernels.steps import Scratch, Slot, Step

_STEPS: dict[type, Callable[..., list[Step]]] = {
    nodes.Loop: loops.loop_steps,
    nodes.Pool: loops.pool_steps,
    nodes.Invoke: loops.invoke_steps,
    nodes.Linear: layers.linear_steps,
    nodes.Multiply: layers.multiply_steps,
    nodes.MultiplyGroups: layers.group_steps,
    nodes.LowRank: low_rank.adapter_steps,
    nodes.Lookup: layers.lookup_steps,
    nodes.Attend: attention.attention_steps,
    nodes.Convolve: late.convolution_steps,
    nodes.Recur: late.recurrent_steps,
    nodes.Banded: lambda node: bands.banded_steps(node, lambda each: _STEPS[type(each)](each)),
}


def steps_for(node: nodes.Node) -> list[Step]:
    """Their scratch memory becomes buffers of the plan."""
    steps = _STEPS[type(node)](node)
    return [replace(step, slots=[*map(_placed, step.slots)]) for step in steps]


def late_steps(node: nodes.Node, sizes: Sequence[int]) -> list[Step]:
    """`sizes` are the values of the node's `late_sizes`."""
    return _STEPS[type(node)](node, sizes)


def _placed(slot: Slot) -> Slot:
    if not isinstance(slot, Scratch):
        return slot
    return View.new(torch.uint8, (size_of(THREADS * slot.thread_bytes + slot.shared_bytes),))
