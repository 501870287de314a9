"""The one generator of loops: threads, broadcasting, strides, packing and tails.

It cuts the output into chunks, and calls a body on each with dense operands. An operand that is
already dense there is used in place; any other is first copied to a buffer that stays in the cache.
A tail is padded to whole blocks in those buffers, so the same instructions round it.
"""

from dataclasses import dataclass

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div, round_up
from bitlathe.jit.types import I64, U8, Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.elementwise.bodies import CHUNK, INPUTS, whole_blocks
from bitlathe.kernels.cpu.elementwise.gather import dense_operand
from bitlathe.kernels.cpu.elementwise.storage import Storage, lane_type
from bitlathe.kernels.cpu.elementwise.walk import Walk
from bitlathe.kernels.problems.elementwise import ElementwiseProblem, is_packed

# `slots` counts the output's elements and, when it is packed, the unused nibble that follows each
# row of `columns` if that is odd. Each walk and `settings` are byte offsets within this block.
# `dense` is 1 if all operands lie as the output does, so that whole chunks need no cutting.
PREPARED = Arguments(
    "body", "slots", "columns", "dense", *(f"{name}_walk" for name in INPUTS), "settings"
)
ARGUMENTS = Arguments("scratch", "out", *INPUTS, *PREPARED.names)

_CHUNK_BYTES = 8192
_BUFFER_BYTES = _CHUNK_BYTES + 320  # room to overrun by a block; and buffers fall in different sets
SCRATCH_BYTES = (len(INPUTS) + 1) * _BUFFER_BYTES  # for each thread


@dataclass(frozen=True)
class Traffic:
    """All that a driver depends on, so that most modes share one."""

    operands: int
    input: Type
    packed_input: bool
    output: Type
    packed_output: bool

    @classmethod
    def of(cls, problem: ElementwiseProblem) -> "Traffic":
        input, output = ((lane_type(e), is_packed(e)) for e in (problem.input, problem.output))
        return cls(problem.operands, *input, *output)


def generate(traffic: Traffic, v: Builder) -> None:
    slots, columns = ARGUMENTS.integer(v, "slots"), ARGUMENTS.integer(v, "columns")
    scratch = ARGUMENTS.pointer(v, "scratch", U8) + v.thread * SCRATCH_BYTES
    out = Storage(ARGUMENTS.pointer(v, "out", traffic.output), traffic.packed_output)
    call, inputs = v.stack(I64, len(CHUNK.names)), INPUTS[: traffic.operands]

    def within_block(name: str) -> Pointer:
        return (v.arguments.view(U8) + ARGUMENTS.integer(v, name)).view(I64)

    def pass_on(name: str, value: Value) -> None:
        (call + CHUNK.names.index(name)).store(value)

    def position(slot: Value) -> Value:
        return slot - slot // (columns + 1) * (columns & 1) if out.is_packed else slot

    pass_on("settings", within_block("settings").address)
    length = _CHUNK_BYTES // max(traffic.input.size, traffic.output.size)
    # Even shares, as torch's own operators take: each thread finds its part in its own cache.
    start, stop = v.share(ceil_div(slots, length))
    at_once = ARGUMENTS.integer(v, "dense") * v.maximum(v.minimum(stop, slots // length) - start, 0)
    with v.when(at_once > 0):
        for name, type in [("out", traffic.output), *((x, traffic.input) for x in inputs)]:
            pass_on(name, (ARGUMENTS.pointer(v, name, type) + start * length).address)
        pass_on("count", at_once * length)
        v.run_alone(ARGUMENTS.integer(v, "body"), call)
    with v.loop(start + at_once, stop) as chunk:
        slot = chunk * length
        first = position(slot)
        count = position(v.minimum(slot + length, slots)) - first
        for index, name in enumerate(inputs, start=1):
            source = Storage(ARGUMENTS.pointer(v, name, traffic.input), traffic.packed_input)
            buffer = (scratch + index * _BUFFER_BYTES).view(traffic.input)
            pass_on(
                name,
                dense_operand(v, source, Walk(within_block(f"{name}_walk")), first, count, buffer),
            )
        in_place = count.equals(whole_blocks(v, count)) & int(not out.is_packed)
        pass_on("out", v.select(in_place, (out.start + first).address, scratch.address))
        pass_on("count", count)
        v.run_alone(ARGUMENTS.integer(v, "body"), call)
        with v.when(~in_place):
            _write_rows(v, scratch.view(traffic.output), count, out, slot, columns)


def _write_rows(
    v: Builder, results: Pointer, count: Value, out: Storage, slot: Value, columns: Value
) -> None:
    """Copy or pack `count` results, the first of which belongs at `slot`."""
    lanes, unit = v.lanes(results.type), 2 if out.is_packed else 1
    pitch = round_up(columns, unit)
    done, at, column = (v.variable(v.index(start)) for start in (0, slot, slot % pitch))
    with v.repeat(lambda: done.value < count):
        run, length = results + done.value, v.minimum(columns - column.value, count - done.value)
        following = (run + length).load()
        (run + length).store(v.constant(0, results.type))  # for a row's unused nibble
        with v.loop(0, length & -lanes, lanes) as i:
            out.write(at.value + i, (run + i).load(lanes))
        with v.loop(length & -lanes, length, unit) as i:
            out.write(at.value + i, (run + i).load(unit))
        (run + length).store(following)
        done.value += length
        at.value += pitch - column.value
        column.value = v.index(0)
