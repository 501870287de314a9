"""The kernels of plain int8: signed rotations at any width, column scales and the mean row."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.formats.rotation import Rotation
from bitlathe.kernels.reference.linear import multiply
from bitlathe.kernels.tables.linear import settle_route
from support.guard import guarded
from tiny_models import error

WIDTHS = [17, 32, 33, 63, 100, 128, 255, 256, 257, 384, 511, 512, 513, 576, 640, 1001]


def weight_of(kind, outputs, columns):
    values = torch.randn(outputs, columns)
    if kind == "column scales":
        values[:, 7] = 0
    if kind == "rank 1":
        values += 3 * torch.randn(columns)
    weight = bl.QWeight.from_float(values)
    assert kind in repr(weight)
    return values, weight


@pytest.mark.parametrize("columns", WIDTHS[1:])
def test_a_rotation_of_any_width_is_orthogonal_and_spreads_every_column(columns):
    rotation, identity = Rotation.covering(columns), torch.eye(columns, dtype=torch.float64)
    matrix = rotation.apply(identity)
    torch.testing.assert_close(matrix @ matrix.T, identity)
    torch.testing.assert_close(rotation.apply(matrix, inverse=True), identity)
    assert matrix.abs().max() < 6 * rotation.gain
    assert rotation.apply(torch.ones(columns)).abs().max() < 5  # nor does it pile up a mean


@pytest.mark.parametrize("kind", ["int8", "column scales", "rank 1"])
@given(
    rows=st.sampled_from([1, 2, 4, 5, 16, 17, 50]),
    columns=st.sampled_from(WIDTHS),
    outputs=st.sampled_from([31, 48, 65]),
    edge=st.sampled_from(["start", "end"]),
)
def test_generated_code_agrees_with_the_reference(isa, kind, rows, columns, outputs, edge):
    values, weight = weight_of(kind, outputs, columns)
    weight = bl.QWeight(weight._header, guarded(weight._buffer, at=edge))
    x = guarded(torch.randn(rows, columns), at=edge)
    (choice,) = bl.explain(bl.ops.linear, x, weight)
    found, decoded = bl.ops.linear(x, weight), weight.dequantize()
    assert choice.target == isa
    assert ("in runs of 256" in choice.problem) == (columns >= 32)
    assert torch.equal(found[-1:], bl.ops.linear(x[-1:], weight))
    assert error(found, x @ values.T) < 0.02
    assert error(decoded, values) < 0.01

    route = settle_route("auto", weight._header.format, "cpu")
    coded = weight._layout.unpack(weight._buffer)
    assert error(found, multiply(x, coded, route).float()) < 2e-6
    assert error(decoded, coded.values()) < 1e-6


def test_a_massive_input_costs_the_other_runs_nothing(isa):
    values, x = torch.randn(64, 2048), torch.randn(3, 2048)
    values[:, :256], x[:, 5] = 0, 1e5
    weight = bl.QWeight.from_float(values)
    assert error(bl.ops.linear(x, weight), x @ values.T) < 0.02


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_no_other(isa, fault):
    weight, x = weight_of("rank 1", 40, 300)[1], torch.randn(6, 300)
    x[2, 299] = fault
    assert bl.ops.linear(x, weight).isfinite().all(1).tolist() == [n != 2 for n in range(6)]
