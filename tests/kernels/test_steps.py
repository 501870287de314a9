"""Steps as data, and the driver's arguments that no eager layer uses."""

import pickle

import torch

import bitlathe as bl
from bitlathe.formats.routes import ROUTES
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu.linear import Layer, Linear, MatrixSlots
from bitlathe.kernels.cpu.products import INT16_PAIRS, Arithmetic
from bitlathe.kernels.expressions import Operand, Totals, apply, load
from bitlathe.kernels.steps import Argument, NativeCall

EXPERTS, ROWS, COLUMNS, OUTPUTS = 3, 7, 70, 37


def experts_step(isa, weight):
    """`relu(x @ weight.T + bias) * gate` for a stack of matrices, with a gate for each row."""
    arithmetic = Arithmetic(weight._header.format, ROUTES["int16"], INT16_PAIRS)
    epilogue = apply("relu", load(Totals())) * load(Operand(1, torch.float32, 0))
    kernel = Linear(arithmetic, torch.float32, epilogue, by_bands=True)
    x, weights, bias, gate, out = map(Argument, range(5))
    layer = Layer(
        MatrixSlots(weights, instance_stride=weight._layout.matrix_bytes),
        OUTPUTS,
        MatrixSlots(out, OUTPUTS, 1, ROWS * OUTPUTS),
        bias,
    )
    rows, gates = MatrixSlots(x, COLUMNS, 1, ROWS * COLUMNS), MatrixSlots(gate, 1, 0, ROWS)
    return kernel.step(TARGETS[isa], rows, ROWS, COLUMNS, [layer], [gates], EXPERTS)


def test_a_step_that_was_pickled_runs_a_stack_with_an_epilogue(isa):
    scheme = bl.Scheme("int8", matmul="int16")
    weight = bl.QWeight.from_float(torch.randn(EXPERTS, OUTPUTS, COLUMNS), scheme)
    x, bias = torch.randn(EXPERTS, ROWS, COLUMNS), torch.randn(EXPERTS, OUTPUTS)
    gate, out = torch.randn(EXPERTS, ROWS, 1), torch.empty(EXPERTS, ROWS, OUTPUTS)
    step = experts_step(isa, weight)
    loaded = pickle.loads(pickle.dumps(step))
    assert loaded == step
    NativeCall([loaded])(*(each.data_ptr() for each in (x, weight._buffer, bias, gate, out)))
    assert torch.equal(out, bl.ops.linear(x, weight, bias).relu() * gate)
