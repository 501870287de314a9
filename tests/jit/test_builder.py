import operator
from operator import add

import pytest
import torch

from bitlathe.jit.builder import Builder
from bitlathe.jit.shuffles import reduced, transposed
from bitlathe.jit.targets import TARGETS
from bitlathe.jit.types import BF16, F32, I32, TYPE_OF
from support.guard import guarded
from support.kernels import mapped

HALVES = [torch.float16, torch.bfloat16]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def assert_same_values(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit() & ~found.isnan(), expected.signbit() & ~expected.isnan())


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_widens_exactly(isa, dtype):
    halves = every_value(dtype)
    assert_same_values(mapped(isa, lambda v, x: x.to(F32), torch.float32, halves), halves.float())


@pytest.mark.parametrize("dtype", HALVES)
def test_floats_round_to_the_nearest_even_half(isa, dtype):
    exact = every_value(dtype).float()
    ties = exact[:-1] / 2 + exact[1:] / 2
    beside = [ties.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    floats = torch.cat([exact, ties, *beside, torch.tensor([65519.99, 65520, 3.4e38, 1e-45])])
    found = mapped(isa, lambda v, x: x.to(TYPE_OF[dtype]), dtype, floats)
    assert_same_values(found, floats.to(dtype))


def test_nearest_integer_sends_ties_to_even(isa):
    floats = torch.cat([torch.arange(-9, 9) / 2, torch.randn(999) * 30000])
    found = mapped(isa, lambda v, x: v.nearest_integer(x), torch.int32, floats)
    assert torch.equal(found, floats.round().int())


@pytest.mark.parametrize("length", [1, 7, 33])
@pytest.mark.parametrize("edge", ["start", "end"])
def test_a_tail_touches_nothing_beyond_its_count(isa, length, edge):
    x = guarded(torch.randn(length), at=edge)
    assert torch.equal(mapped(isa, lambda v, x: 1 - x * 3, torch.float32, x), 1 - x * 3)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_operators_follow_the_types_sign(dtype):
    x = torch.arange(256).to(dtype)
    found = mapped("portable", lambda v, x: v.maximum(x >> 1, 3).to(I32), torch.int32, x)
    assert torch.equal(found, (x >> 1).clamp(min=3).int())


@pytest.mark.parametrize(
    ("dtype", "side", "lanes"),
    [(torch.int32, 4, 8), (torch.int32, 16, 16), (torch.int16, 8, 8), (torch.int8, 8, 32)],
)
def test_each_square_of_some_rows_is_transposed(dtype, side, lanes):
    x = torch.randperm(side * lanes).to(dtype)

    def formula(v, rows):
        return v.join(transposed(rows.split(lanes)))

    found = mapped("portable", formula, dtype, x, lanes=len(x))
    assert torch.equal(found, x.view(side, -1, side).transpose(0, 2).flatten())


@pytest.mark.parametrize("count", [1, 2, 8, 16])
def test_rows_reduced_together_get_the_bits_that_each_gets_alone(count):
    x = torch.randn(count * 16)

    def formula(v, rows):
        together = reduced(rows.split(16), add)
        alone = v.join([v.reduce(row, add) for row in rows.split(16)])
        return v.join([together - alone] * 15 + [together])

    found = mapped("portable", formula, torch.float32, x, lanes=len(x))
    assert not found[:count].any()
    torch.testing.assert_close(found[-count:], x.view(count, 16).sum(1))


def test_mistakes_are_caught_while_generating():
    v = Builder(TARGETS["portable"])
    floats, integers = v.constant(1, F32, 4), v.constant(1, I32, 4)
    mistakes = {
        "differ in type": lambda: floats + integers,
        "cannot stretch": lambda: floats + v.constant(1, F32, 8),
        "f32 has no &": lambda: floats & floats,
        "bf16 has no": lambda: operator.add(*[v.constant(1, BF16)] * 2),
        "is no i32": lambda: integers + 0.5,
        "unknown while generating": lambda: bool(floats < 2),
        "cannot store": lambda: v.stack(F32, 4).store(integers),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(TypeError, match=message):
            mistake()
