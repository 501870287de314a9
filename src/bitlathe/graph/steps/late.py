"""The steps of nodes whose argument blocks depend on their sizes in ways that no formula states.

A convolution is cut into boxes, and a recurrent layer into bands. Both are laid out once a call's
sizes are known.
"""

from collections.abc import Sequence
from dataclasses import replace

from bitlathe.graph.nodes import Convolve, Recur
from bitlathe.graph.steps.operands import with_epilogue, with_operands
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu.conv.binding import conv_steps
from bitlathe.kernels.cpu.conv.output import ConvEpilogue
from bitlathe.kernels.cpu.conv.slots import Addresses, Table
from bitlathe.kernels.cpu.recurrent.launch import time_step
from bitlathe.kernels.steps import Step
from bitlathe.kernels.tables import fused


def convolution_steps(node: Convolve, sizes: Sequence[int]) -> list[Step]:
    (out,), (epilogue, operands), problem = node.out, with_operands(node.epilogue), node.problem
    geometry = node.settings.geometry(sizes, problem.geometry.inputs, problem.geometry.outputs)
    problem = replace(problem, geometry=geometry, dtype=node.x.dtype, out_dtype=out.dtype)
    choice, generator = (fused.FLOAT_CONV if problem.filter_dtype else fused.CONV).choose(problem)
    images = (x for x in epilogue.operands_read if operands[x.number - 1].strides[0] != 0)
    generator = replace(generator, epilogue=ConvEpilogue(epilogue, frozenset(images)))  # type: ignore[type-var]
    addresses = Addresses(node.x, node.weight, out, Table(operands), node.x_range)
    first, *rest = conv_steps(generator, TARGETS[choice.target], geometry, addresses)
    return [replace(first, choices=[with_epilogue(choice, epilogue)]), *rest]


def recurrent_steps(node: Recur, sizes: Sequence[int]) -> list[Step]:
    steps, batch, inputs, narrow, hidden, threads = sizes
    shapes = (steps * batch, inputs), (batch, narrow), (batch, hidden)
    step = time_step(node.forward, steps, *shapes, threads, node.operands)
    return [replace(step, choices=[node.choice])]
