"""`.weight` is still a weight, to code that has never heard of bitlathe."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import bitlathe as bl
from tiny_models import error, operators

torch.manual_seed(0)
X, ROWS = torch.randn(5, 64), torch.tensor([3, 31, 0])


@pytest.fixture
def weight():
    return bl.quantize(nn.Linear(64, 32)).weight


def test_it_looks_like_a_frozen_parameter(weight):
    assert isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((32, 64), torch.float32, False)
    assert "int8" in repr(weight)
    assert weight.tolist() == weight.numpy().tolist() == weight.dequantize().tolist()
    with pytest.warns(UserWarning, match="stay frozen"):
        assert not weight.requires_grad_().requires_grad


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("use", "operator"),
    [
        (lambda w: functional.linear(X, w), "linear"),
        (lambda w: functional.linear(X, w, X[:, :32]), "linear"),
        (lambda w: X.expand(2, 5, 64) @ w.T, "linear"),
        (lambda w: X.mm(w.detach().t()), "linear"),
        (lambda w: torch.addmm(X[0, :32], X, w.transpose(0, 1)), "linear"),
        (lambda w: torch.addmm(X[:, :1], X, w.T, beta=2, alpha=3), "linear"),
        (lambda w: functional.linear(X.bfloat16(), w.to(torch.bfloat16)), "linear"),
        (lambda w: functional.embedding(ROWS, w), "embedding"),
        (lambda w: functional.embedding(ROWS, w.clone(), max_norm=0.1), "embedding"),
        (lambda w: functional.embedding_bag(ROWS[None], w, padding_idx=-1), "embedding"),
        (lambda w: w[ROWS - 2], "embedding"),
        (lambda w: w[2:9:3] + w[-1], "embedding"),
        (lambda w: w.index_select(0, ROWS), "embedding"),
        (lambda w: X[:, :32] @ w, "dequantize"),
        (lambda w: w @ X.T, "linear"),
        (lambda w: torch.einsum("bi,oi->bo", X, w), "dequantize"),
        (lambda w: torch.cat([w, w.T.reshape(32, 64)]), "dequantize"),
        (lambda w: w[:, 3:9].sum(0) * w.norm(), "dequantize"),
        (lambda w: w.view(4, -1)[1].contiguous(), "dequantize"),
        (lambda w: torch.stack(w.chunk(2)), "dequantize"),
        (lambda w: torch.zeros(32, 64).copy_(w), "dequantize"),
    ],
)
def test_any_use_is_right_and_explained(weight, use, operator, inference):
    with torch.inference_mode(inference):
        assert error(use(weight), use(weight.dequantize())) < 0.02
        assert set(operators(use, weight)) == {operator}


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.zero_(),
        lambda w: w.data.mul_(2),
        lambda w: w.copy_(torch.zeros(32, 64)),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: w.__setitem__((slice(None), 3), 1.0),
        lambda w: w.data[3].zero_(),
        lambda w: w.view(-1)[:5].fill_(1),
        lambda w: w.T.add_(1),
        lambda w: setattr(w, "data", torch.zeros(32, 64)),
        lambda w: torch.add(X[0], 1, out=w),
        lambda w: torch._foreach_zero_([w]),
        nn.init.kaiming_uniform_,
    ],
)
def test_writes_raise(weight, write):
    with pytest.raises(RuntimeError, match="read-only"):
        write(weight)


def test_a_view_copies_to_an_ordinary_tensor(weight):
    for values in (copy.deepcopy(weight[1]), weight[1].clone()):
        assert type(values) is torch.Tensor
        assert values.tolist() == weight[1].tolist()


def test_data_can_be_replaced_by_another_quantized_weight(weight):
    other = bl.quantize(nn.Linear(64, 32)).weight
    weight.data = other.data.to(torch.bfloat16)
    assert weight.dtype == torch.bfloat16
    assert torch.equal(weight.dequantize(), other.dequantize().bfloat16())
