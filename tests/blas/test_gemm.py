"""GEMM against F64 and SciPy: every row of the type table, every layout, and block edges."""

import dataclasses
import itertools
import math
from contextlib import nullcontext

import pytest
import scipy.linalg.blas
import torch
from torch.testing import assert_close

import bitlathe as bl
from bitlathe.blas import gemm
from bitlathe.formats.names import dtype_name
from bitlathe.jit.targets import TARGETS, Tile
from bitlathe.kernels.cpu.blas import gemm as generated
from bitlathe.kernels.cpu.products import products_of
from bitlathe.kernels.problems.blas import BlasProblem, Strided
from bitlathe.kernels.problems.blas_types import SIGNATURES, bf16, c64, c128, f16, f32, f64, i8, i32
from support.guard import guarded


def random(*shape, dtype):
    if dtype in (i8, i32):
        return torch.randint(-128, 128, shape, dtype=dtype)
    return torch.randn(shape, dtype=dtype)


def wide(x):
    return x.to(c128 if x.is_complex() else f64)


def check(a, b, c, alpha=3, beta=-2, **options):
    expected = alpha * (wide(a) @ wide(b)) + beta * wide(c)
    assert gemm(a, b, c, alpha, beta, **options) is c
    if c.dtype == i32:
        assert torch.equal(wide(c), expected)
        return
    eps = torch.finfo(c.dtype).eps
    assert_close(wide(c), expected, rtol=eps / 2, atol=min(eps, 2**-23) * 8 * (a.shape[-1] + 8))


def operands(m, n, k, dtype, make=random):
    return (
        make(m, k, dtype=dtype),
        make(k, n, dtype=dtype),
        make(m, n, dtype=i32 if dtype == i8 else dtype),
    )


@pytest.fixture(params=["best", "reference"])
def either(request):
    with bl.limit_isa("reference") if request.param == "reference" else nullcontext():
        yield


@pytest.mark.parametrize(
    "row", SIGNATURES["gemm"].rows, ids=lambda row: "-".join(map(dtype_name, row))
)
def test_every_row_of_the_table(either, row):
    a, b, c = (
        random(2, 37, 300, dtype=row[0]),
        random(2, 300, 21, dtype=row[1]),
        random(2, 37, 21, dtype=row[2]),
    )
    check(a, b, c, compute=row[-1])
    assert torch.equal(gemm(a, b, out_dtype=row[2]), gemm(a, b, c))


@pytest.mark.parametrize("dtype", [bf16, i8])
def test_edges_touch_nothing_past_the_end(isa, dtype):
    def rows(*shape, dtype):
        return guarded(random(*shape, dtype=dtype))

    def columns(*shape, dtype):
        return guarded(random(*shape[::-1], dtype=dtype)).T

    for sizes in [(1, 1, 1), (1, 70, 33), (70, 1, 33), (16, 64, 64), (7, 17, 1031), (201, 19, 9)]:
        check(*operands(*sizes, dtype, rows))
        check(*operands(*sizes, dtype, columns))


@pytest.mark.parametrize("dtype", [f16, i8])
def test_several_pieces_bands_and_slabs(dtype):
    check(*operands(1100, 530, 530, dtype))


LAYOUTS = [
    lambda x: x,
    lambda x: x.T.contiguous().T,
    lambda x: x.repeat_interleave(2, 0).repeat_interleave(3, 1)[::2, ::3],
    lambda x: x.conj().resolve_conj().conj(),
    lambda x: x.mH.contiguous().mH,
]


@pytest.mark.parametrize("dtype", [f16, i8, c64])
def test_every_layout(dtype):
    layouts = LAYOUTS if dtype.is_complex else LAYOUTS[:3]
    for choice in itertools.product(layouts, repeat=3):
        check(*(lay(x) for lay, x in zip(choice, operands(27, 35, 41, dtype), strict=True)))


@pytest.mark.parametrize("dtype", [bf16, f32])
def test_batch_axes_broadcast_and_need_not_fold(dtype):
    a, b = random(3, 1, 5, 9, dtype=dtype), random(4, 9, 7, dtype=dtype)
    check(a, b, random(3, 6, 5, 7, dtype=dtype)[:, 1:5])


def test_lists():
    a, b = [random(m, 9, dtype=i8) for m in (3, 4)], random(9, 5, dtype=i8)
    for result, left in zip(gemm(a, b), a, strict=True):
        assert torch.equal(result, left.int() @ b.int())
    assert gemm([], []) == []


@pytest.mark.parametrize(("prefix", "dtype"), [("s", f32), ("d", f64), ("c", c64), ("z", c128)])
def test_agrees_with_scipy(prefix, dtype):
    a, b, c = operands(20, 20, 20, dtype)
    alpha = 1 - 2j if dtype.is_complex else 1.5
    theirs = getattr(scipy.linalg.blas, f"{prefix}gemm")
    expected = theirs(alpha, a.numpy(), b.numpy(), 0.5, c.numpy(), trans_a=2, trans_b=1)
    assert_close(gemm(a.mH, b.mT, c, alpha, 0.5).numpy(), expected, rtol=1e-4, atol=1e-4)


def test_int8_is_exact_at_the_extremes(isa):
    k, codes = 131_071, torch.tensor([-128, 127], dtype=i8)
    result = gemm(codes[:, None].repeat(1, k), codes[:, None].repeat(1, k).T)
    assert torch.equal(result.long(), torch.outer(codes.long(), codes.long()) * k)


@pytest.mark.parametrize("primitive", ["dot4_unsigned", "dot4_signed"])
def test_byte_products_in_their_portable_form(primitive, monkeypatch):
    target = dataclasses.replace(
        TARGETS["portable"], name=primitive, tiles={primitive: Tile(1, 16)}
    )
    monkeypatch.setitem(TARGETS, primitive, target)
    problem = BlasProblem("gemm", (i8, i8, i32, i32, i32, i32), "cpu")
    kernel = generated.build(target, *products_of(target), problem)
    for lay in LAYOUTS[:2]:
        a, b, c = operands(9, 21, 2100, i8)
        expected = 2 * a.int() @ b.int() - c
        tensors = [lay(a), lay(b), c]
        kernel([*map(Strided, tensors)])(tensors, [2, -1])
        assert torch.equal(c, expected)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("dtype", [f16, f32, c64])
def test_a_zero_factor_reads_nothing(either, dtype, batch):
    ones, nans = (torch.full((*batch, 20, 20), x, dtype=dtype) for x in (1, math.nan))
    assert gemm(ones, ones, nans.clone(), beta=0).eq(20).all()
    assert gemm(nans, nans, ones.clone(), alpha=0, beta=3).eq(3).all()
    assert gemm(nans, nans, nans.clone(), alpha=0, beta=0).eq(0).all()
    assert gemm(nans[..., :0], nans[..., :0, :], ones.clone(), math.inf, 2).eq(2).all()
    assert gemm(ones[..., :0, :], ones).shape == (*batch, 0, 20)


def test_bits_depend_on_neither_threads_nor_other_rows():
    a, b, _ = operands(150, 200, 700, bf16)
    before, whole = torch.get_num_threads(), gemm(a, b, out_dtype=f32)
    assert torch.equal(gemm(a[7:8], b, out_dtype=f32), whole[7:8])
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert torch.equal(gemm(a, b, out_dtype=f32), whole)
    finally:
        torch.set_num_threads(before)


def test_autocast_changes_nothing(either):
    for dtype in (f16, f32):
        a, b, _ = operands(9, 9, 9, dtype)
        expected = gemm(a, b)
        with torch.autocast("cpu"):
            assert torch.equal(gemm(a, b), expected)
