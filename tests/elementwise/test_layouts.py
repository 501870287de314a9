"""Broadcasting, strides, packing, tails and threads."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import bitlathe as bl
from support.elementwise import check_against_reference, qtype, random_codes
from support.guard import guarded

TYPES = [("quint8", "quint8"), ("qint4", "qint4"), ("quint4", "qint32"), ("qint32", "quint4")]


def scale_of(dtype):
    return {"quint8": 0.02, "qint32": 1e-9}.get(dtype, 0.3)


def operand(dtype, codes):
    return bl.QTensor(codes, qtype(dtype, scale_of(dtype)))


def check(output, *operands):
    mode = {1: "negate", 2: "sub", 3: "fuse_mul_add3"}[len(operands)]
    check_against_reference(mode, *operands, out_type=qtype(output, 2 * scale_of(output)))


@st.composite
def strided(draw, dtype, shape):
    """Codes of this shape, with their axes in any order and gaps along any of them."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2])) for _ in shape]
    memory = random_codes(dtype, [shape[axis] * steps[axis] for axis in order])
    whole = memory.permute([order.index(axis) for axis in range(len(shape))])
    return whole[tuple(slice(None, None, step) for step in steps)]


@pytest.mark.parametrize(("input", "output"), TYPES)
@settings(max_examples=60)
@given(data=st.data())
def test_any_shapes_and_strides(input, output, data):
    shapes = data.draw(mutually_broadcastable_shapes(num_shapes=3, max_dims=5, max_side=7))
    check(output, *(operand(input, data.draw(strided(input, s))) for s in shapes.input_shapes))


@pytest.mark.parametrize(("input", "output"), TYPES)
@pytest.mark.parametrize(
    "shapes",
    [
        ((), ()),
        ((70_001,), ()),
        ((70_001, 1), (1,)),
        ((30_001, 3), (3,)),
        ((3, 20_011), (20_011,)),
        ((5, 16_384), (5, 1)),
        ((301, 1), (257,)),
        ((3, 17, 31, 33), (17, 1, 1)),
        ((7, 1, 99, 1), (11, 1, 9)),
    ],
    ids=str,
)
def test_rows_that_cross_chunks(input, output, shapes, isa):
    check(output, *(operand(input, random_codes(input, shape)) for shape in shapes))


def test_transposed_and_expanded_operands():
    x = random_codes("quint8", (300, 211))
    check("quint8", operand("quint8", x.T), operand("quint8", x[:, 5].expand(211, 300)))


@pytest.mark.parametrize("at", ["start", "end"])
@pytest.mark.parametrize(("input", "output"), TYPES)
def test_nothing_outside_the_operands_is_touched(input, output, at, isa, monkeypatch):
    def fenced(shape):
        q = operand(input, random_codes(input, shape))
        q._array = q._array._replace(stored=guarded(q._array.stored, at=at))
        return q

    bl.ops._arrays._prepare.cache_clear()
    monkeypatch.setattr(
        bl.ops._operands,
        "empty_strided_cpu",
        lambda shape, _, dtype: guarded(torch.empty(shape, dtype=dtype), at=at),
    )
    for columns in (1, 2, 31, 32, 33, 64, 65, 127, 8191, 8193):
        check(output, fenced((3, columns)), fenced((columns,)))
    bl.ops._arrays._prepare.cache_clear()


@pytest.mark.parametrize("threads", [1, 3])
def test_any_number_of_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check("qint4", *(operand("qint4", random_codes("qint4", (333, 333))) for _ in range(2)))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", ["quint8", "qint4"])
@pytest.mark.parametrize(
    ("shapes", "expected"), [(((0, 3), (3,)), (0, 3)), (((3, 1), (0,)), (3, 0))]
)
def test_empty_operands(dtype, shapes, expected):
    x, y = (operand(dtype, random_codes(dtype, shape)) for shape in shapes)
    out = bl.ops.elementwise("add", x, y, out_type=x.qtype)
    assert out.shape == out.codes.shape == out.dequantize().shape == expected


def test_only_the_output_is_allocated():
    codes = random_codes("quint8", (1000, 1000))
    x, y = operand("quint8", codes.T), operand("quint8", codes[0])
    out = bl.ops.elementwise("fuse_add_tanh", x, y, out_type=qtype("quint4", 0.2))
    with torch.profiler.profile(profile_memory=True) as profile:
        bl.ops.elementwise("fuse_add_tanh", x, y, out_type=out.qtype)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == out.nbytes == 500_000


def test_an_output_of_more_than_2_to_the_31_elements():
    rows = operand("quint4", torch.arange(2**15 + 1)[:, None] % 16)
    columns = operand("quint4", torch.arange(2**16) % 13)
    out = bl.ops.elementwise("sub", rows, columns, out_type=rows.qtype)
    last = bl.ops.elementwise(
        "sub", operand("quint4", rows.codes[-1]), columns, out_type=rows.qtype
    )
    assert torch.equal(out._array.stored[-1], last._array.stored)
