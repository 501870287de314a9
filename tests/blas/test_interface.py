"""What the routines take, what they refuse, and what they say about it."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import bitlathe as bl
from bitlathe import blas
from bitlathe.formats.names import dtype_name
from bitlathe.kernels.problems.blas_types import SIGNATURES, bf16, c64, f16, f32, f64, i8

DOCS = (Path(__file__).parents[2] / "docs" / "blas.md").read_text()


def ones(*shape, dtype=f16):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.complex64])
def test_numpy_arrays_are_used_in_place_whatever_their_strides(dtype):
    x, whole = np.arange(70).astype(dtype), np.ones(140, dtype)
    x.flags.writeable = False
    y = whole[::-2]
    assert blas.axpy(2, x, y) is y
    assert np.array_equal(whole[::-2], 2 * np.arange(70) + 1)
    assert (whole[::2] == 1).all()
    assert blas.iamax(x[::-1]) == 0
    result = blas.dot(x[:4], x[:4][::-1])
    assert type(result) is dtype
    assert result == 4


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.int8, np.float32, np.float64])
def test_numpy_matrices_with_negative_strides(dtype):
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 3, 20, 20)).astype(dtype)
    a, b = a[::-1, :, ::-1], b[:, ::-1, ::-2]
    expected = a.astype(float) @ b.astype(float)
    result = blas.gemm(a, b)
    assert result.dtype == (np.int32 if dtype is np.int8 else dtype)
    assert np.array_equal(result, expected)
    assert np.array_equal(blas.gemm(a, b, np.empty_like(result)[:, ::-1, ::-1]), expected)


def test_lists_are_batches():
    xs, ys = [ones(5), 2 * ones(5)], [ones(5), ones(5)]
    assert blas.axpy(2, xs, ys) is ys
    assert blas.dot(xs, ys).tolist() == [15, 50]
    assert blas.asum([y.numpy() for y in ys]).tolist() == [15, 25]


def test_types_may_be_numpy_types_or_names():
    a = np.ones((2, 2), np.float16)
    assert (
        blas.gemm(a, a, alpha=np.float32(2), compute="float32", out_dtype=np.float32).dtype == "f4"
    )


@pytest.mark.parametrize(
    ("call", "nearest"),
    [
        (lambda: blas.axpy(1, ones(3), ones(3, dtype=bf16)), "x bfloat16, y bfloat16"),
        (lambda: blas.axpy(ones(dtype=f64), ones(3), ones(3)), "alpha float32, x float16"),
        (lambda: blas.axpy(ones(dtype=f32), ones(3), ones(3), f16), "compute float32"),
        (lambda: blas.scal(1j, ones(3, dtype=f32)), "alpha complex64, x complex64"),
        (lambda: blas.dot(ones(3), ones(3), compute=f64), "compute float32"),
        (lambda: blas.copy(ones(3), ones(3, dtype=f32)), "x float16, y float16"),
        (lambda: blas.nrm2(ones(3, dtype=i8)), "x float16"),
        (lambda: blas.rotm(*ones(2, 3, dtype=c64), [-2, 0, 0, 0, 0]), "x float16"),
        (lambda: blas.rotg(ones(), ones(dtype=f32)), "a float32, b float32"),
        (lambda: blas.gemm(*ones(2, 3, 3, dtype=i8), alpha=0.5), "alpha int32"),
        (lambda: blas.gemm(*ones(2, 3, 3, dtype=i8), alpha=2**31), "alpha int32"),
        (lambda: blas.gemm(*ones(2, 3, 3, dtype=i8), out_dtype=f32), "c int32"),
    ],
)
def test_a_combination_outside_the_table_names_the_nearest(call, nearest):
    with pytest.raises(bl.UnsupportedError, match=f"nearest that work: .*{nearest}"):
        call()


def test_the_first_offer_keeps_the_type_of_the_data():
    with pytest.raises(bl.UnsupportedError, match=r"work: \(alpha float64, x float64"):
        blas.scal(np.float32(2), np.ones(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: blas.axpy(1, m[0, :3], m[1]), "same length"),
        (lambda m: blas.axpy(1, [m[0], m[1, :3]], [m[2], m[3]]), "same length"),
        (lambda m: blas.axpy(1, [m[0]], [m[2], m[3]]), "x has 1, y has 2"),
        (lambda m: blas.axpy(1, [m[0], m[1].float()], [m[2], m[3]]), "one type"),
        (lambda m: blas.axpy(1, m[0], np.broadcast_to(m[1].numpy(), 4)), "read-only"),
        (lambda m: blas.axpy(1, m[0, 1:], m[0, :-1]), "overlaps x"),
        (lambda m: blas.axpy(1, m[0], m[1].to("meta")), "both cpu and meta"),
        (lambda m: blas.copy(m[0], m[0], reverse=True), "overlaps x"),
        (lambda m: blas.scal(2, m[0, :1].expand(4)), "elements overlap"),
        (lambda m: blas.scal(2, m.as_strided((3, 2), (2, 4))), "elements overlap"),
        (lambda m: blas.scal(2, [m[0], m[:, 0]]), "another x"),
        (lambda m: blas.scal(m[0], m[1]), "shares one number"),
        (lambda m: blas.scal(2, m[0, 0]), "must be a vector"),
        (lambda m: blas.swap(m[0], ones(4).requires_grad_()), "requires a gradient"),
        (lambda m: blas.swap(m[0], torch.inference_mode()(ones)(4)), "read-only"),
        (lambda m: blas.rot(m[0], m[:, 0], 0, 1), "overlaps"),
        (lambda m: blas.rotm(m[0], m[1], [2, 0, 0, 0, 0]), "flag"),
        (lambda m: blas.rotm(m[0], m[1], [-1, 0, 0, 0]), "param has shape"),
        (lambda m: blas.gemm(m, ones(4, 4), m.T), "overlaps a"),
        (lambda m: blas.gemm(ones(4, 4), m.numpy()[::-1], m), "overlaps b"),
        (lambda m: blas.gemm([ones(4, 4), m], ones(4, 4), [m, ones(4, 4)]), "overlaps a"),
        (lambda m: blas.gemm(ones(4, 3), ones(4, 4), m), "3 columns against 4 rows"),
        (lambda m: blas.gemm(ones(2, 4, 4), ones(3, 4, 4)), "batch axes"),
        (lambda m: blas.gemm(ones(3, 4), ones(4, 4), m), r"must be \[3, 4\]"),
        (lambda m: blas.gemm(ones(4, 4), ones(4, 4), m, out_dtype=f32), "but c is float16"),
        (lambda m: blas.gemm(m, m, beta=1), "no c"),
    ],
)
def test_bad_operands_are_refused_with_nothing_written(call, message):
    matrix = torch.randn(4, 4, dtype=f16)
    before = matrix.clone()
    with pytest.raises(ValueError, match=message):
        call(matrix)
    assert torch.equal(matrix, before)


def test_a_repeated_call_is_checked_like_the_first():
    m, other = ones(4, 4), ones(4, 4)
    for alpha in (1, 2, 2, 0):
        assert blas.gemm(m, m, other, alpha).eq(4 * alpha).all()
        assert blas.gemm(m * alpha, m).eq(4 * alpha).all()
        assert blas.axpy(alpha, m[0], other[0]).eq(5 * alpha).all()
    with pytest.raises(ValueError, match="overlaps"):
        blas.gemm(m, m, m)
    with pytest.raises(ValueError, match="overlaps"):
        blas.axpy(1, m[0], m.flatten()[1:5])
    with bl.limit_isa("reference"):
        assert bl.explain(blas.gemm, m, m)[0].kernel == "gemm.reference"


def test_what_is_no_array_is_refused():
    with pytest.raises(TypeError, match="x must be a tensor or a NumPy array, not float"):
        blas.nrm2([3.0, 4.0])
    with pytest.raises(TypeError, match="dense"):
        blas.nrm2(ones(3).to_sparse())
    with pytest.raises(ValueError, match="byte order"):
        blas.nrm2(np.ones(3, np.dtype("f4").newbyteorder()))


def test_views_that_only_interleave_are_accepted():
    m = ones(4, 8)
    assert blas.gemm(m[:, :4], m[:, :4], m[:, 4:]).eq(4).all()
    assert blas.scal(2, ones(12).as_strided((3, 3), (2, 3))).eq(2).all()
    assert blas.axpy(2, m[0], m[0]).tolist() == [3] * 4 + [12] * 4


def test_gradients_flow_and_writes_are_seen_by_autograd():
    a, b = torch.randn(3, 4, requires_grad=True), torch.randn(4, 2)
    blas.nrm2(blas.gemm(a, b).flatten()).backward()
    assert_close(a.grad, torch.autograd.grad((a @ b).norm(), a)[0])
    saved = ones(3)
    loss = (ones(3).requires_grad_() * saved).sum()
    blas.scal(2, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_negated_view_is_read_as_it_shows():
    negated = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    assert blas.dot(negated, ones(2, dtype=f32)) == -6


def test_explain_says_who_does_the_work(isa):
    (uniform,) = bl.explain(blas.gemm, *ones(2, 3, 3, dtype=f32))
    assert uniform.kernel == "gemm.torch"
    for dtype in (bf16, i8):
        (choice,) = bl.explain(blas.gemm, *ones(2, 3, 3, dtype=dtype))
        assert choice.target == isa
        assert "one type throughout" in choice.rejected["gemm.torch"]


def test_the_docs_hold_the_type_table():
    for routine, signature in SIGNATURES.items():
        rows = ", ".join(f"({' '.join(map(dtype_name, row))})" for row in signature.rows)
        for long, short in (("float", "f"), ("complex", "c")):
            rows = rows.replace(long, short)
        assert f"| `{routine}` | {' '.join(signature.slots)} | {rows} |" in DOCS


def test_the_examples_in_the_docs_run():
    for snippet in re.findall(r"```python\n(.*?)```", DOCS, re.DOTALL):
        exec(snippet, {})


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_a_repeated_call_on_arrays_is_checked_like_the_first(dtype):
    m, other = (np.arange(16).reshape(4, 4) % 3).astype(dtype), np.ones((4, 4), dtype)
    for a in (m, m, m[::-1], m[::-1]):
        product = blas.gemm(a, m, alpha=2)
        assert product.dtype == dtype
        assert np.array_equal(product, 2 * a.astype(float) @ m.astype(float))
        assert blas.gemm(a, m, other) is other
        assert type(blas.dot(a[:, 0], m[:, 1])) is dtype
        assert np.array_equal(blas.copy(a, other), a)
    with pytest.raises(ValueError, match="overlaps"):
        blas.gemm(m[::-1], m, m)
    other.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        blas.copy(m, other)


@pytest.mark.parametrize("start", [0, 4])
def test_an_operand_whose_storage_was_freed_is_refused(start):
    whole = ones(8)
    x = whole[start : start + 4]
    assert blas.nrm2(x) == 2
    whole.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        blas.nrm2(x)


def test_a_mask_is_not_ignored():
    with pytest.raises(TypeError, match="masked array"):
        blas.nrm2(np.ma.array([3.0, 4.0], mask=[False, True]))


def test_tracers_and_transforms_see_the_arithmetic():
    def work(m):
        return blas.dot(blas.gemm(m, m), m)

    m = torch.arange(4.0).view(2, 2).half()
    expected = work(m)
    assert torch.equal(make_fx(work)(ones(2, 2))(m), expected)
    assert torch.equal(torch.vmap(work)(m[None])[0], expected)


@pytest.mark.filterwarnings("error::UserWarning")
def test_torch_compile_steps_around_a_routine():
    def function(a, b):
        return blas.nrm2(blas.scal(2, blas.gemm(a + 1, b))) - 1

    a, b = torch.randn(2, 5, 5, dtype=torch.float16)
    assert torch.equal(torch.compile(function, backend="eager")(a, b), function(a, b))
