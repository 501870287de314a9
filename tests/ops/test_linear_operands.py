"""Everything that can be passed to `ops.linear`. The kernels' arithmetic is tested with them."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import bitlathe as bl
from bitlathe.ops import linear
from tiny_models import error

torch.manual_seed(0)
FLOATS, BIAS, X = torch.randn(32, 64), torch.randn(32), torch.randn(6, 64)


@pytest.fixture(scope="module")
def weight():
    return bl.QWeight.from_float(FLOATS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat_interleave(2, dim=1)[::2, ::2],
        lambda x: x[:1].expand(2, 3, 64),
        lambda x: x[2:],
        torch._neg_view,
        lambda x: x.to_sparse(),
        lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
    ],
)
def test_any_layout_gives_what_a_plain_copy_does(weight, view, dtype):
    x = view(X.to(dtype))
    plain = torch.tensor(x.to_dense().clone().tolist(), dtype=dtype)
    bias = torch._neg_view(-BIAS.repeat_interleave(2))[::2]
    assert torch.equal(linear(x, weight, bias), linear(plain, weight, BIAS.to(dtype)))


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64), (64,), (2, 3, 1, 64)])
def test_empty_and_bare_inputs_get_torchs_shapes(weight, shape):
    x = torch.ones(shape, requires_grad=True)
    y = linear(x, weight, BIAS)
    assert y.shape == functional.linear(x, FLOATS).shape
    y.sum().backward()
    assert x.grad.shape == shape


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_inputs(weight, layout):
    x = torch.nested.nested_tensor([X[:2], X[2:]], layout=layout)
    assert torch.equal(torch.cat(linear(x, weight, BIAS).unbind()), linear(X, weight, BIAS))


def test_a_subclass_of_the_input_survives(weight):
    class Marked(torch.Tensor):
        pass

    y = linear(X.as_subclass(Marked), weight)
    assert type(y) is Marked
    assert torch.equal(y, linear(X, weight))


def freed(tensor):
    view = torch.cat([tensor, tensor])[len(tensor) :]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (lambda w: (X[:, :63], w), ValueError, r"\[6, 63\]; its last axis must be 64"),
        (lambda w: (X[0, 0], w), ValueError, "last axis"),
        (lambda w: (X, w, BIAS[:5]), ValueError, r"bias has shape \[5\]"),
        (lambda w: (X.numpy(), w), TypeError, "input must be a tensor"),
        (lambda w: (X, w, 1.0), TypeError, "bias must be a tensor"),
        (lambda w: (X, FLOATS), TypeError, "QWeight.from_float"),
        (lambda w: (X.long(), w), bl.UnsupportedError, "int64"),
        (lambda w: (X.to("meta"), w), ValueError, "input is on meta"),
        (lambda w: (X, w, BIAS.to("meta")), ValueError, "bias is on meta"),
        (lambda w: (X, w.to("meta")), ValueError, "weight is on meta"),
        (lambda w: (freed(X), w), ValueError, "storage was freed"),
        (lambda w: (X, w, freed(BIAS)), ValueError, "storage was freed"),
    ],
)
def test_bad_operands_are_named(weight, arguments, kind, message):
    linear(X, weight, BIAS)  # a kernel that is already prepared must not let them through
    with pytest.raises(kind, match=message):
        linear(*arguments(weight))


def test_the_registered_operator_checks_its_buffer(weight):
    operator = torch.ops.bitlathe.linear.default
    torch.library.opcheck(
        operator, (X.clone().requires_grad_(), weight._buffer, BIAS, weight._description)
    )
    with pytest.raises(ValueError, match="contiguous bytes"):
        operator(X, weight._buffer[:-1], None, weight._description)


def test_a_stack_multiplies_each_slice_by_its_matrix():
    floats, x, bias = torch.randn(3, 20, 40), torch.randn(3, 2, 5, 40), torch.randn(3, 20)
    stack = bl.QWeight.from_float(floats)
    each = [linear(x[i], bl.QWeight.from_float(floats[i]), bias[i]) for i in range(3)]
    assert torch.equal(linear(x, stack, bias), torch.stack(each))
    gradient = torch.func.grad(lambda x: linear(x, stack, bias).sum())(x)
    assert error(gradient, floats.sum(1)[:, None, None].expand_as(x)) < 0.02
    with pytest.raises(ValueError, match=r"must start with \[3\]"):
        linear(x[:2], stack)


@pytest.mark.parametrize("strided", [False, True])
def test_gradients_are_those_of_the_decoded_weight(weight, strided):
    def gradients(product):
        x, bias = X.clone().requires_grad_(), BIAS.clone().requires_grad_()
        y = product(x.T.contiguous().T if strided else x, bias).mul_(X[:, 32:]) + x[:, :32]
        return torch.autograd.grad(y.sum(), (x, bias))

    expected = gradients(lambda x, bias: functional.linear(x, weight.dequantize(), bias))
    torch.testing.assert_close(gradients(lambda x, bias: linear(x, weight, bias)), expected)


def test_second_derivatives(weight):
    x = X.clone().requires_grad_()
    (first,) = torch.autograd.grad(linear(x, weight).square().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert error(second[0], 2 * (FLOATS.T @ FLOATS).sum(0)) < 0.02


def test_transforms(weight):
    def layer(x, bias=BIAS):
        return linear(x, weight, bias)

    decoded = weight.dequantize()
    assert torch.equal(torch.vmap(layer, in_dims=1)(X.T), layer(X))
    assert torch.equal(torch.vmap(layer)(X, BIAS.expand(6, 32)), layer(X))
    assert torch.equal(torch.func.functionalize(layer)(X), layer(X))
    assert torch.equal(make_fx(lambda x: layer(x))(X)(2 * X), layer(2 * X))
    torch.testing.assert_close(torch.func.jacrev(layer)(X[0]), decoded)
    torch.testing.assert_close(torch.func.jacfwd(layer)(X[0]), decoded)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(X, X))).tangent
    torch.testing.assert_close(tangent, X @ decoded.T)


def test_autocast_gives_its_type_and_float_gradients(weight):
    x, bias = X.clone().requires_grad_(), BIAS.clone().requires_grad_()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = linear(x, weight, bias)
    assert torch.equal(y, linear(X.bfloat16(), weight, BIAS))
    y.sum().backward()
    assert x.grad.dtype == bias.grad.dtype == torch.float32


def test_it_compiles_as_one_graph(weight):
    compiled = torch.compile(lambda x, w: linear(x, w, BIAS), fullgraph=True, backend="eager")
    for each in (weight, bl.QWeight.from_float(-FLOATS), bl.QWeight.from_float(FLOATS, "int4")):
        assert torch.equal(compiled(X, each), linear(X, each, BIAS))


def test_tracers_see_a_weight_being_dequantized():
    weight, x = bl.QWeight.from_float(torch.randn(32, 64)), torch.randn(3, 64)

    def product(x):
        return x @ weight.dequantize().T

    compiled = torch.compile(product, fullgraph=True, backend="eager")
    for graph in (make_fx(product)(x), compiled):
        assert torch.equal(graph(x), product(x))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda w: bl.QWeight(w, "int8"), TypeError, "from_float"),
        (lambda w: bl.QWeight.from_float(w.to("meta")), ValueError, "meta device"),
        (lambda w: bl.QWeight.from_float(w).dequantize("float32"), TypeError, "torch.float32"),
    ],
)
def test_mistakes_with_a_weight(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(torch.randn(4, 8))


def test_a_scheme_takes_numpys_integers():
    assert repr(bl.Scheme(group_size=np.int64(8))) == repr(bl.Scheme(group_size=8))
