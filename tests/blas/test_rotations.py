"""The rotation builders against SciPy and their definitions, and `rotm` with every flag."""

import itertools
import math

import numpy as np
import pytest
import scipy.linalg.blas
import torch
from torch.testing import assert_close

from bitlathe import blas
from bitlathe.kernels.problems.blas_types import SIGNATURES, f64

NAN = math.nan


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (-2, 0, (1, 0, -2, 0)),
        (0, 0, (1, 0, 0, 0)),
        (0, -2, (0, 1, -2, 1)),
        (-4, 3, (0.8, -0.6, -5, -0.6)),
        (3, -4, (-0.6, 0.8, -5, -1 / 0.6)),
        (3e300, 4e300, (0.6, 0.8, 5e300, 1 / 0.6)),
        (1j, 0, (1, 0, 1j, 0)),
        (0, 2j, (0, -1j, 2, 2j)),
        (3j, 4, (0.6, 0.8j, 5j, 4)),
    ],
)
def test_rotg_cases(a, b, expected):
    assert tuple(blas.rotg(a, b)) == pytest.approx(expected)


def test_rotg_agrees_with_scipy():
    a, b = np.random.default_rng(0).normal(size=(2, 20))
    c, s, _, _ = blas.rotg(a, b)
    assert_close(np.stack([c, s], axis=1), np.array([*map(scipy.linalg.blas.drotg, a, b)]))


@pytest.mark.parametrize("dtype", [row[0] for row in SIGNATURES["rotg"].rows])
def test_rotg_feeds_rot(dtype):
    x, y = torch.randn(2, 1, dtype=dtype)
    c, s, r, _ = blas.rotg(x[0], y[0])
    assert (c.dtype, s.dtype) == (dtype.to_real(), dtype)
    blas.rot(x, y, c, s)
    assert_close(
        torch.cat([x, y]), torch.stack([r, 0 * r]), rtol=0, atol=8 * torch.finfo(dtype).eps
    )


def test_rotmg_agrees_with_scipy():
    for arguments in np.random.default_rng(0).uniform(0.1, 3, (20, 4)):
        assert_close(blas.rotmg(*arguments).param, scipy.linalg.blas.drotmg(*arguments).tolist())


def test_rotmg_zeroes_y_and_keeps_its_weights_in_range():
    weights = [1e-40, 1e-9, 2.0, 1e9, 1e40]
    cases = itertools.product(weights, weights, [0.5, -7.0], [3.0])
    d1, d2, x1, y1 = torch.tensor([*cases], dtype=f64).T
    new = blas.rotmg(d1, d2, x1, y1)
    x, y = blas.rotm(x1[:, None].clone(), y1[:, None].clone(), new.param)
    assert set(new.param[:, 0].tolist()) == {-1, 0, 1}
    assert_close(x[:, 0], new.x1, rtol=1e-12, atol=0)
    assert (new.d2.sqrt() * y[:, 0].abs() <= 1e-12 * new.d1.sqrt() * new.x1.abs()).all()
    assert_close(new.d1 * new.x1**2, d1 * x1**2 + d2 * y1**2, rtol=1e-12, atol=0)
    assert torch.cat([new.d1, new.d2]).log2().abs().max() < 24


def test_rotmg_special_cases():
    assert blas.rotmg(-1, 1, 1, 1) == blas.rotmg(1, -4, 1, 1) == ([-1, 0, 0, 0, 0], 0, 0, 0)
    assert blas.rotmg(2, 3, 4, 0) == ([-2, 0, 0, 0, 0], 2, 3, 4)
    assert blas.rotmg(math.inf, 1, 1, 1).d1 == math.inf


@pytest.mark.parametrize("listed", [False, True])
def test_rotm_gives_each_instance_its_own_flag_and_reads_no_implied_entry(listed):
    param = torch.tensor(
        [[-1, 2, 3, 4, 5], [0, NAN, 3, 4, NAN], [1, 2, NAN, NAN, 5], [-2, NAN, NAN, NAN, NAN]]
    )
    x, y = torch.ones(4, 1), torch.tensor([[10], [10], [10], [math.inf]])
    blas.rotm(*((list(x), list(y)) if listed else (x, y)), param)
    assert x.flatten().tolist() == [42, 41, 12, 1]
    assert y.flatten().tolist() == [53, 13, 49, math.inf]
