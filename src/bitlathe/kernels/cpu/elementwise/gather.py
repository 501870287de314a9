"""Making part of an operand dense: broadcasting, strides and unpacking.

Copies may write up to a vector past their end, where the next one overwrites it.
"""

from bitlathe.jit.builder import Builder
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.elementwise.bodies import whole_blocks
from bitlathe.kernels.cpu.elementwise.storage import Storage
from bitlathe.kernels.cpu.elementwise.walk import Walk


def dense_operand(
    v: Builder, source: Storage, walk: Walk, first: Value, count: Value, buffer: Pointer
) -> Value:
    """The address of the operands of outputs `first` to `first + count`, one after another."""
    address, done = v.variable(buffer.address), v.variable(v.index(0))
    columns, rows, step, row_step = walk.length(0), walk.length(1), walk.stride(0), walk.stride(1)
    with v.repeat(lambda: done.value < count):
        row, column, offset = map(v.variable, walk.locate(first + done.value))
        if not source.is_packed:
            is_one_run = step.equals(1) & (column.value + whole_blocks(v, count) <= columns)
            with v.when(is_one_run & done.value.equals(0)):
                address.value = (source.start + (offset.value + column.value)).address
                done.value = count
        with v.repeat(lambda: (done.value < count) & (row.value < rows)):
            to, start = buffer + done.value, offset.value + column.value * step
            length = v.minimum(columns - column.value, count - done.value)
            taken = v.variable(v.index(1))  # rows; stretched and transposed ones go together
            with v.when((row_step < step) & column.value.equals(0) & length.equals(columns)):
                taken.value = v.minimum((count - done.value) // columns, rows - row.value)
            is_transposed = (taken.value > 1) & (row_step > 0)
            with v.when(is_transposed):
                _read_across(v, source, walk, start, taken.value, to)
            with v.when(~is_transposed):
                _read_run(v, source, walk, start, length, to)
                _repeat_run(v, to, length, length * taken.value)
            done.value += length * taken.value
            row.value += taken.value
            column.value = v.index(0)
            offset.value += row_step * taken.value
    return address.value


def _read_run(
    v: Builder, source: Storage, walk: Walk, start: Value, length: Value, to: Pointer
) -> None:
    lanes, step, done = v.lanes(to.type), walk.stride(0), v.variable(v.index(0))
    with v.when(step.equals(0)):
        repeated = v.broadcast(source.read(start), lanes)
        with v.loop(0, length, lanes) as i:
            (to + i).store(repeated)
        done.value = length
    with v.when(step.equals(1)):
        if source.is_packed:  # vectors start on a byte
            to.store(source.read(start))
            done.value = start & 1
        stop = v.minimum(length, walk.extent - start - (lanes - 1))
        with v.repeat(lambda: done.value < stop):
            (to + done.value).store(source.read(start + done.value, lanes))
            done.value += lanes
    with v.loop(done.value, length) as i:
        (to + i).store(source.read(start + i * step))


def _repeat_run(v: Builder, run: Pointer, length: Value, total: Value) -> None:
    """Doubling what is there makes long vectors of even the shortest run."""
    lanes, filled = v.lanes(run.type), v.variable(length)
    with v.repeat(lambda: filled.value < total):
        with v.loop(0, v.minimum(filled.value, total - filled.value), lanes) as i:
            (run + filled.value + i).store((run + i).load(lanes))
        filled.value *= 2


def _read_across(
    v: Builder, source: Storage, walk: Walk, start: Value, rows: Value, to: Pointer
) -> None:
    """Whole rows, a column at a time: in a transposed operand, a column shares its cache lines."""
    columns, step, row_step = walk.length(0), walk.stride(0), walk.stride(1)
    with v.loop(columns) as column, v.loop(rows) as row:
        (to + row * columns + column).store(source.read(start + column * step + row * row_step))
