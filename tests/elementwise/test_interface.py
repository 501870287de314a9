"""`QType`, `QTensor`, and what `elementwise` refuses."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import bitlathe as bl
from bitlathe.formats.qtypes import CODE_TYPES
from support.elementwise import qtype, random_codes

S8, U8 = bl.QType("qint8", 0.1), bl.QType("quint8", 0.1, 3)


def ones(type, *shape):
    return bl.QTensor(torch.ones(shape, dtype=torch.int64), type)


@pytest.mark.parametrize("dtype", CODE_TYPES)
@pytest.mark.parametrize("shape", [(), (1,), (5, 7), (2, 3, 4)])
def test_codes_come_back_and_decode(dtype, shape):
    codes, type = random_codes(dtype, shape), qtype(dtype, 0.3)
    for q in (original := bl.QTensor(codes, type), copy.deepcopy(original)):
        q = pickle.loads(pickle.dumps(q))
        assert (q.shape, q.qtype, q.codes.dtype) == (shape, type, codes.dtype)
        assert torch.equal(q.codes, codes)
        assert torch.equal(q.dequantize(), (codes.long() - type.zero_point).float() * type.scale)


def test_four_bit_rows_are_packed_low_nibble_first():
    q = bl.QTensor(torch.tensor([[1, -2, 3], [-8, 7, -1]]), bl.QType("qint4", 1))
    assert q._array.stored.tolist() == [[0xE1, 0x03], [0x78, 0x0F]]
    assert q.nbytes == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_floats_pass_through_f32(dtype):
    x = (torch.randn(9, 50) * 5).to(dtype).requires_grad_().T
    q = U8.quantize(x)
    assert torch.equal(q.codes, U8.quantize(x.float().contiguous()).codes)
    assert torch.equal(q.dequantize(dtype), q.dequantize().to(dtype))


def test_requantize():
    q, narrow = bl.QTensor(random_codes("qint8", (999,)), S8), bl.QType("quint4", 0.6, 7)
    assert torch.equal(q.requantize(narrow).codes, narrow.quantize(q.dequantize()).codes)


@pytest.mark.parametrize("dtype", CODE_TYPES)
@pytest.mark.parametrize(("low", "high"), [(-1, 3), (2, 5), (-7, -6), (0, 0), (-1e-42, 1e-42)])
def test_a_type_from_a_range_covers_it_finely(dtype, low, high):
    x = torch.linspace(low, high, 1000)
    type = bl.QType.from_range(dtype, x)
    assert (type.quantize(x).dequantize() - x).abs().max() <= type.scale / 2 + 1e-6
    if x.abs().max() > 1e-30:
        assert type.scale * CODE_TYPES[dtype].highest <= (max(high, 0) - min(low, 0)) * 1.000001


def test_numbers_from_numpy_and_torch():
    assert bl.QType("quint8", np.float32(0.1), np.int64(3)) == U8
    assert bl.QType("quint8", torch.tensor(0.1), torch.tensor(3)) == U8


def test_tracers_see_the_whole_computation():
    def function(x):
        q = U8.quantize(x)
        total = bl.ops.elementwise("add", q, q, out_type=S8).dequantize()
        return total, bl.ops.elementwise("lt", x, total)

    traced = make_fx(function)(torch.randn(50))
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    x = torch.randn(50)
    for graph in (traced, compiled, torch.vmap(function)):
        torch.testing.assert_close(graph(x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize("scale", [0, -1.0, math.inf, math.nan, 1e39, 1e-46, 10**400])
def test_a_scale_must_be_positive_and_finite(scale):
    with pytest.raises(ValueError, match="scale must be positive and finite"):
        bl.QType("qint8", scale)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: bl.QType("int8", 1), ValueError, "did you mean 'qint8'"),
        (lambda: bl.QType("qint8", "1"), TypeError, "scale must be a number"),
        (lambda: bl.QType("qint8", 1, 3), ValueError, "zero_point of qint8 must be 0"),
        (lambda: bl.QType("quint4", 1, 16), ValueError, "from 0 to 15, not 16"),
        (lambda: bl.QType("quint8", 1, 0.5), TypeError, "zero_point must be an integer"),
        (lambda: bl.QType.from_range("qint8", torch.tensor([math.nan])), ValueError, "NaN"),
        (lambda: bl.QTensor(torch.ones(2), S8), TypeError, "integers, not float32"),
        (lambda: bl.QTensor(torch.tensor([128]), S8), ValueError, "-128 to 127: not 128"),
        (lambda: bl.QTensor(torch.tensor([8]).char(), qtype("qint4", 1)), ValueError, "not 8"),
        (lambda: bl.QTensor(torch.tensor([1]), "qint8"), TypeError, "must be a QType"),
        (lambda: S8.quantize(torch.tensor([1])), TypeError, "float tensors"),
        (lambda: S8.quantize(torch.eye(2).to_sparse()), TypeError, "dense"),
        (lambda: ones(S8).dequantize(torch.int8), TypeError, "gives floats"),
    ],
)
def test_bad_types_and_tensors(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("mode", "operands", "out_type", "error", "message"),
    [
        ("fuse_add_rleu", [ones(S8)] * 2, S8, ValueError, "did you mean 'fuse_add_relu'"),
        ("ADD", [ones(S8)] * 2, S8, ValueError, "did you mean 'add'"),
        ("add", [ones(S8)], S8, ValueError, "add takes 2 operands, not 1"),
        ("add", [ones(S8), ones(U8)], S8, ValueError, "one type, not qint8 and quint8"),
        ("add", [ones(S8), torch.ones(1)], S8, ValueError, "one type, not qint8 and float32"),
        ("add", [ones(S8), 1], S8, TypeError, "not int"),
        ("add", [torch.ones(1)] * 2, S8, ValueError, "takes QTensors, not plain float32"),
        ("add", [ones(S8)] * 2, None, TypeError, "out_type of add must be a QType"),
        ("add", [ones(S8, 2), ones(S8, 4, 3)], S8, ValueError, r"\(2,\) and \(4, 3\) do not broad"),
        ("add", [ones(S8), ones(S8).to("meta")], S8, ValueError, "on cpu and meta"),
        ("neq", [ones(S8)] * 2, None, ValueError, "not qint8"),
        ("isnan", [torch.ones(1).int()], None, ValueError, "not int32"),
        ("lt", [torch.ones(1).double()] * 2, None, ValueError, "not float64"),
        ("lt", [torch.ones(1), torch.ones(1).half()], None, ValueError, "float32 and float16"),
        ("lt", [torch.ones(1)] * 2, S8, ValueError, "takes no out_type"),
    ],
)
def test_bad_calls(mode, operands, out_type, error, message):
    with pytest.raises(error, match=message):
        bl.ops.elementwise(mode, *operands, out_type=out_type)


def test_a_tensor_whose_storage_was_freed():
    x = torch.ones(100)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        bl.ops.elementwise("isnan", x)
