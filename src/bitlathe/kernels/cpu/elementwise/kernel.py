"""A driver and a body, compiled apart and joined when they are called."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from bitlathe.jit.builder import Builder
from bitlathe.jit.compiler import Module
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.scratch import scratch
from bitlathe.jit.targets import Target
from bitlathe.kernels.axes import merged_axes
from bitlathe.kernels.cpu.elementwise import bodies, driver
from bitlathe.kernels.cpu.elementwise.walk import pack_walk
from bitlathe.kernels.problems.elementwise import (
    ElementwiseCall,
    ElementwiseProblem,
    Grids,
    Layout,
    Shape,
)

Body = Callable[[ElementwiseProblem, Builder], None]

_WORTH_SHARING = 1 << 15  # elements
_GRID = struct.Struct("fi")


def body_module(target: Target, body: Body, problem: ElementwiseProblem) -> Module:
    return Module.generate(target, {"elementwise_body": partial(body, problem)})


@cache
def _driver(target: Target, traffic: driver.Traffic) -> Program:
    return Program.compile(target, {"elementwise_driver": partial(driver.generate, traffic)})


@cache
def _body(target: Target, body: Body, problem: ElementwiseProblem) -> int:
    (address,) = body_module(target, body, problem).load().values()
    return address


def launcher(
    target: Target, body: Body, problem: ElementwiseProblem, layouts: Sequence[Layout], shape: Shape
) -> Callable[[Sequence[Tensor], Tensor, bytes], None]:
    """A function of the inputs, the output, and the settings that `body` reads."""
    traffic = driver.Traffic.of(problem)
    program, body_address = _driver(target, traffic), _body(target, body, replace(problem, size=1))
    slots = columns = prod(shape)
    if traffic.packed_output and (odd := prod(shape[-1:])) % 2:
        slots, columns = slots + slots // odd, odd
    walks = [pack_walk(layout, shape) for layout in layouts]
    walks += [b""] * (len(bodies.INPUTS) - len(layouts))
    offsets = accumulate(map(len, walks), initial=8 * len(driver.ARGUMENTS.names))
    strides = (layout.stretched(len(shape)) for layout in layouts)
    in_order = merged_axes(shape, *strides) == [(slots, (1,) * len(layouts))]
    dense = in_order and not (traffic.packed_input or traffic.packed_output)
    fixed = driver.PREPARED.pack(body_address, slots, columns, dense, *offsets) + b"".join(walks)
    pack_addresses = struct.Struct(f"{2 + len(layouts)}q{8 * walks.count(b'')}x").pack
    run, steps, shared = program.run, program.steps, slots > _WORTH_SHARING

    def launch(inputs: Sequence[Tensor], out: Tensor, settings: bytes) -> None:
        threads = team_size() if shared else 1
        _, memory, _owner = scratch(threads * driver.SCRATCH_BYTES)
        addresses = pack_addresses(memory, out.data_ptr(), *map(Tensor.data_ptr, inputs))
        run(steps, addresses + fixed + settings, threads)

    return launch


def prepare(
    target: Target, problem: ElementwiseProblem, layouts: Sequence[Layout], shape: Shape
) -> ElementwiseCall:
    launch = launcher(target, bodies.generate_formula, problem, layouts, shape)
    if problem.output == torch.bool:
        return lambda inputs, out, _: launch(inputs, out, b"")

    def call(inputs: Sequence[Tensor], out: Tensor, grids: Grids) -> None:
        packed = [_GRID.pack(g.scale, g.zero_point) if g else bytes(_GRID.size) for g in grids]
        launch(inputs, out, b"".join(packed))

    return call
