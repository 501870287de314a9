"""Level 1 against F64 and SciPy, for every row of the type table."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import scipy.linalg.blas
import torch
from torch.testing import assert_close

import bitlathe as bl
from bitlathe import blas
from bitlathe.formats.names import dtype_name
from bitlathe.kernels.problems.blas_types import SIGNATURES, bf16, c64, c128, f16, f32, f64
from support.guard import guarded

LENGTH = 4096 + 512 + 67  # a chunk, a run, some blocks and a tail
PARAM = [-1.0, 0.5, -0.25, 2.0, 1.5]


def abs1(x):
    return x.real.abs() + x.imag.abs() if x.is_complex() else x.abs()


def rotated(x, y, c, s):
    return c.real * x + s * y, c.real * y - s.conj() * x


# From the arguments in F64: what the routine returns.
FORMULAS = {
    "axpy": lambda alpha, x, y: alpha * x + y,
    "scal": lambda alpha, x: alpha * x,
    "copy": lambda x, y: x,
    "swap": lambda x, y: (y, x),
    "rot": rotated,
    "rotm": lambda x, y, param: (param[1] * x + param[3] * y, param[2] * x + param[4] * y),
    "dot": lambda x, y: (x * y).sum(-1),
    "dotc": lambda x, y: (x.conj() * y).sum(-1),
    "nrm2": lambda x: x.norm(dim=-1),
    "asum": lambda x: abs1(x).sum(-1),
    "iamax": lambda x: abs1(x).argmax(-1),
    "iamin": lambda x: abs1(x).argmin(-1),
}
ROWS = [
    pytest.param(routine, row, id="-".join([routine, *map(dtype_name, row)]))
    for routine in FORMULAS
    for row in SIGNATURES[routine].rows
]


def wide(x):
    return x.to(c128 if x.is_complex() else f64, copy=True)


def check(routine, row, make=lambda dtype: torch.randn(2, LENGTH, dtype=dtype), reverse=False):
    types = dict(zip(SIGNATURES[routine].slots, row, strict=True))
    result_type = types.pop("result", None)
    options = {"compute": types.pop("compute")} if "compute" in types else {}
    arguments = {
        slot: make(dtype) if slot in ("x", "y") else torch.randn((), dtype=dtype)
        for slot, dtype in types.items()
    }
    if routine == "rotm":
        arguments["param"] = torch.tensor(PARAM, dtype=row[0])
    exact = {slot: wide(value) for slot, value in arguments.items()}
    if reverse:
        exact["x"], options["reverse"] = exact["x"].flip(-1), True
    expected = FORMULAS[routine](**exact)
    actual = getattr(blas, routine)(**arguments, **options)
    if isinstance(actual, tuple):
        actual = torch.stack([actual[0].flip(-1) if reverse else actual[0], actual[1]])
        expected = torch.stack(expected)
    if routine in ("iamax", "iamin"):
        assert torch.equal(actual, expected)
        return
    assert actual.dtype == (result_type or types["x"])
    # One rounding of the result, after arithmetic in F32 or better.
    noise = min(torch.finfo(actual.dtype).eps, 2**-23) * (256 if result_type else 16)
    assert_close(
        wide(actual), expected, rtol=max(torch.finfo(actual.dtype).eps / 2, noise / 16), atol=noise
    )


def usual_row(routine, dtype):
    signature = SIGNATURES[routine]
    rows = [row for row in signature.rows if row[signature.slots.index("x")] == dtype]
    return rows[-1 if dtype.is_complex else 0]


@pytest.mark.parametrize("limit", [None, "reference"])
@pytest.mark.parametrize(("routine", "row"), ROWS)
def test_every_row_of_the_table(routine, row, limit):
    with bl.limit_isa(limit) if limit else nullcontext():
        check(routine, row)


@pytest.mark.parametrize(
    ("routine", "dtype"),
    [("axpy", bf16), ("swap", f16), ("rot", c64), ("dot", f16), ("nrm2", f32), ("iamin", f64)],
)
def test_tails_touch_nothing_past_the_end(isa, routine, dtype):
    for length in (1, 31, 32, 67, 513, 4097):
        for at in ("start", "end"):
            make = partial(
                lambda n, at, dtype: guarded(torch.randn(n, dtype=dtype), at=at), length, at
            )
            check(routine, usual_row(routine, dtype), make)


VIEWS = {
    "stepped": lambda dtype: torch.randn(3, 3 * 700, dtype=dtype)[:, 1::3],
    "transposed": lambda dtype: torch.randn(70, 3, dtype=dtype).T,
    "batch axes that do not fold": lambda dtype: torch.randn(4, 5, 3, 70, dtype=dtype)[1:, ::2, :2],
    "conjugate": lambda dtype: torch.randn(700, dtype=dtype).conj(),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("routine", FORMULAS)
def test_views(routine, view):
    for dtype in (bf16, f64 if routine == "rotm" else c64):
        check(routine, usual_row(routine, dtype), VIEWS[view])


@pytest.mark.parametrize("routine", ["axpy", "copy", "swap", "rot", "rotm", "dot", "dotc"])
def test_reverse_walks_x_from_its_far_end(routine):
    for dtype in (f16, f64):
        check(routine, usual_row(routine, dtype), reverse=True)


def test_gaps_are_never_written():
    whole = torch.ones(100, 3, dtype=bf16)
    blas.rot(whole[:, 0], whole[:, 2], 2, 1)
    assert torch.equal(whole, torch.tensor([3, 1, 1], dtype=bf16).expand(100, 3))


def test_an_expanded_input_is_one_element_used_often():
    x, y = torch.tensor([2], dtype=f16).expand(100), torch.ones(100, dtype=f16)
    assert blas.dot(x, y) == 200
    assert blas.axpy(3, x, y).eq(7).all()


@pytest.mark.parametrize(("prefix", "dtype"), [("s", f32), ("d", f64), ("c", c64), ("z", c128)])
def test_agrees_with_scipy(prefix, dtype):
    x, y = torch.randn(2, 1000, dtype=dtype).numpy()
    real = {"c": "sc", "z": "dz"}.get(prefix, prefix)
    theirs = partial(getattr, scipy.linalg.blas)
    close = partial(assert_close, rtol=1e-4, atol=1e-4, check_dtype=False)
    dot, dotc = ("dotu", "dotc") if dtype.is_complex else ("dot", "dot")
    close(blas.dot(x, y).item(), theirs(prefix + dot)(x, y))
    close(blas.dot(x, y, reverse=True).item(), theirs(prefix + dot)(x, y, incx=-1))
    close(blas.dotc(x, y).item(), theirs(prefix + dotc)(x, y))
    close(blas.nrm2(x).item(), theirs(real + "nrm2")(x))
    close(blas.asum(x).item(), theirs(real + "asum")(x))
    assert blas.iamax(x) == theirs(f"i{prefix}amax")(x)
    close(blas.axpy(0.3, x, y.copy()), theirs(prefix + "axpy")(x, y.copy(), a=0.3))
    close(blas.rot(x.copy(), y.copy(), 0.6, 0.8), theirs(real[::-1] + "rot")(x, y, 0.6, 0.8))


@pytest.fixture(params=["generated", "reference"])
def either(request):
    with bl.limit_isa("reference") if request.param == "reference" else nullcontext():
        yield


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [
        (f16, (-24, 0, 7)),
        (bf16, (-133, -70, -48, 0, 44, 70, 118)),
        (f32, (-149, -70, -48, 0, 44, 70, 118)),
        (c64, (-100, 100)),
        (f64, (-1074, -520, -452, 0, 448, 520, 1014)),
    ],
)
def test_a_norm_neither_overflows_nor_underflows(either, dtype, exponents):
    for unit in (2.0**exponent for exponent in exponents):
        assert blas.nrm2(torch.tensor([3 * unit, 4 * unit], dtype=dtype)) == 5 * unit
        assert blas.nrm2(torch.full([128 * 128], unit, dtype=dtype)) == 128 * unit


def test_a_norm_combines_chunks_of_different_scales(either):
    for low, high in ((1e-15, 1e-13), (1e11, 1e13), (1e-30, 1e30)):
        x = torch.cat([torch.full([4096], low), torch.zeros(4096), torch.full([9], high)])
        assert_close(blas.nrm2(x), x.double().norm().float(), rtol=1e-6, atol=0)


def test_a_norm_passes_on_nan_before_infinity(either):
    x = torch.zeros(10_000)
    assert blas.nrm2(x) == 0
    x[5000] = -math.inf
    assert blas.nrm2(x) == math.inf
    x[9000] = math.nan
    assert blas.nrm2(x).isnan()


def test_positions_take_the_first_tie_and_nan_only_in_front(either):
    x = torch.full([10_000], 2.0)
    x[[4096, 7]], x[[9000, 37, 69]], x[[5000, 4100]] = math.nan, -5, 1
    assert (blas.iamax(x), blas.iamin(x)) == (37, 4100)
    assert (blas.iamax(x[7:]), blas.iamin(x[7:])) == (0, 0)
    assert blas.iamin(torch.full([5000], math.inf)) == 0
    assert blas.iamax(torch.tensor([3 + 3j, 5])) == 0  # not the modulus


def test_zero_skips_axpy_but_not_scal(either):
    for dtype in (f16, f32):
        x = torch.tensor([math.nan, math.inf, 1], dtype=dtype)
        assert blas.axpy(0, x, torch.ones_like(x)).eq(1).all()
        assert blas.scal(0, x).isnan().tolist() == [True, True, False]


def test_a_real_factor_scales_each_part_alone(either):
    assert blas.scal(2, torch.tensor([complex(math.inf, 1)])).item() == complex(math.inf, 2)


def test_only_a_half_compute_type_rounds_the_scalar(either):
    x = torch.full([3], 3.0, dtype=bf16)
    assert blas.scal(1 + 2**-8, x.clone())[0] == 3 + 2**-6
    assert blas.scal(1 + 2**-8, x.clone(), compute=bf16)[0] == 3
    ones = torch.ones(4096, dtype=bf16)
    assert blas.dot(ones, ones, compute=bf16) == 4096


def test_copies_keep_every_bit():
    bits = torch.arange(-(2**15), 2**15).short()
    for dtype in (f16, bf16):
        copied = blas.copy(bits.view(dtype), torch.empty(2**16, dtype=dtype))
        assert torch.equal(copied.view(torch.int16), bits)


@pytest.mark.parametrize("dtype", [f32, c128])
def test_reductions_keep_their_bits_across_threads_strides_and_batches(either, dtype):
    x, y = torch.randn(2, 200_003, dtype=dtype)
    stepped, batch = torch.stack([x, y], dim=1)[:, 0], torch.stack([x, y])
    before = torch.get_num_threads()
    for reduce in (lambda x: blas.dot(x, y.expand_as(x)), blas.nrm2, blas.asum):
        results = [reduce(stepped), reduce(batch)[0]]
        try:
            for threads in (1, 2, 3):
                torch.set_num_threads(threads)
                results.append(reduce(x))
        finally:
            torch.set_num_threads(before)
        assert len({result.item() for result in results}) == 1


def test_empty_vectors_and_batches():
    empty = torch.empty(2, 0, dtype=f16)
    assert blas.dot(empty, empty).tolist() == blas.nrm2(empty).tolist() == [0, 0]
    assert blas.iamax(empty).tolist() == [-1, -1]
    assert blas.axpy(2, empty, empty) is empty
    assert blas.asum(empty.T).shape == blas.asum([]).shape == (0,)
    assert blas.scal(2, []) == []
