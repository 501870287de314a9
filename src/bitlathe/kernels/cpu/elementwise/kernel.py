"""A driver and a body, compiled apart and joined when they are called."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod

from bitlathe.jit.builder import Builder
from bitlathe.jit.compiler import Module
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.scratch import scratch
from bitlathe.jit.targets import Target
from bitlathe.kernels.cpu.elementwise import bodies, driver
from bitlathe.kernels.cpu.elementwise.storage import is_packed, lane_type
from bitlathe.kernels.cpu.elementwise.walk import nibble_strides, pack_walk
from bitlathe.kernels.elementwise_problem import Array, ElementwiseKernel, ElementwiseProblem

Body = Callable[[ElementwiseProblem, Builder], None]

_WORTH_SHARING = 1 << 15  # elements
_HEADER_BYTES = 8 * len(driver.ARGUMENTS.names)
_GRID = struct.Struct("fi")


def driver_module(target: Target, traffic: driver.Traffic) -> Module:
    return Module.generate(target, {"elementwise_driver": partial(driver.generate, traffic)})


def body_module(target: Target, body: Body, problem: ElementwiseProblem) -> Module:
    return Module.generate(target, {"elementwise_body": partial(body, problem)})


def traffic_of(problem: ElementwiseProblem) -> driver.Traffic:
    input, output = problem.input, problem.output
    return driver.Traffic(
        problem.operands, lane_type(input), is_packed(input), lane_type(output), is_packed(output)
    )


@cache
def _driver(target: Target, traffic: driver.Traffic) -> Program:
    return Program.of(*driver_module(target, traffic).load().values())


@cache
def _body(target: Target, body: Body, problem: ElementwiseProblem) -> int:
    (address,) = body_module(target, body, problem).load().values()
    return address


def launcher(
    target: Target, body: Body, problem: ElementwiseProblem
) -> Callable[[Sequence[Array], Array, bytes], None]:
    """A function of the inputs, the output, and the settings that `body` reads."""
    traffic = traffic_of(problem)
    program, body_address = _driver(target, traffic), _body(target, body, replace(problem, size=1))
    absent = (0, 0) * (len(bodies.INPUTS) - problem.operands)

    def launch(inputs: Sequence[Array], out: Array, settings: bytes) -> None:
        walks, operands = b"", list[int]()
        for stored, shape, _ in inputs:
            operands += stored.data_ptr(), _HEADER_BYTES + len(walks)
            strides = nibble_strides(shape) if traffic.packed_input else stored.stride()
            walks += pack_walk(shape, strides, out.shape)
        slots = columns = prod(out.shape)
        if traffic.packed_output and 2 * out.stored.numel() != slots:
            slots, columns = 2 * out.stored.numel(), prod(out.shape[-1:])
        threads = team_size() if slots > _WORTH_SHARING else 1
        _, memory, _owner = scratch(threads * driver.SCRATCH_BYTES)
        common = body_address, memory, slots, columns, _HEADER_BYTES + len(walks)
        header = driver.ARGUMENTS.pack(*common, out.stored.data_ptr(), *operands, *absent)
        program(header + walks + settings, threads)

    return launch


def build(target: Target, problem: ElementwiseProblem) -> ElementwiseKernel:
    launch = launcher(target, bodies.generate_formula, problem)

    def call(inputs: Sequence[Array], out: Array) -> None:
        grids = [array.grid for array in (out, *inputs)]
        packed = [_GRID.pack(g.scale, g.zero_point) if g else bytes(_GRID.size) for g in grids]
        launch(inputs, out, b"".join(packed))

    return call
