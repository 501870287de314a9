import pytest
import torch

import bitlathe as bl
from tiny_models import error


def fitted(floats, scheme):
    weight = bl.QWeight.from_float(floats, scheme)
    return weight._layout.unpack(weight._buffer).values(), weight.nbytes * 8 / floats.numel()


@pytest.mark.parametrize("columns", [256, 320, 384, 544, 576, 1536, 2080, 11008])
def test_int4_takes_at_most_four_and_a_half_bits(columns):
    assert fitted(torch.randn(16, columns), "int4")[1] <= 4.5


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6])
def test_half_a_bit_is_saved_at_almost_no_loss(bits):
    floats = torch.randn(32, 512) * torch.rand(32, 1)
    values, size = fitted(floats, f"int{bits}")
    for named in ({"group_size": 32}, {"offset": True}):
        plain, plain_size = fitted(floats, bl.Scheme(f"int{bits}", **named))
        assert (size, plain_size) == (bits + 0.5, bits + 1)
        assert error(values, floats) < 1.06 * error(plain, floats)


@pytest.mark.parametrize(
    ("make", "allowed"),
    [
        (lambda x: x * 1e-30, 0.08),
        (lambda x: x * 1e37, 0.08),
        (lambda x: x + 100, 0.0012),
        (lambda x: x - 100, 0.0012),
        (lambda x: x.abs(), 0.05),
        (lambda x: x * 0 + 0.3, 0.005),
        (lambda x: x + 5 * (torch.arange(300) // 32 % 2), 0.05),
    ],
    ids=["tiny", "huge", "positive", "negative", "folded", "constant", "mixed signs"],
)
def test_odd_weights(make, allowed):
    floats = make(torch.randn(8, 300))
    assert error(fitted(floats, "int4")[0], floats) < allowed


def test_column_scales_let_small_columns_use_the_whole_grid():
    floats = torch.randn(512, 1024)
    floats[:, ::50] /= 10
    values, size = fitted(floats, "int4")
    plain, _ = fitted(floats, bl.Scheme("int4", group_size=32))
    assert size <= 4.5
    assert error(values[:, ::50], floats[:, ::50]) < 0.2 * error(plain[:, ::50], floats[:, ::50])


def test_zeros_stay_zeros():
    floats = torch.randn(4, 256)
    floats[0], floats[1, 32:64] = 0, 0
    assert not fitted(floats, "int4")[0][floats == 0].any()
