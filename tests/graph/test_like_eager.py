"""A plan has the values, the side effects and the refusals of the model that it stands for."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bitlathe as bl
from bitlathe.graph import plan
from support.plans import check, planned
from tiny_models import error, mlp


def compiled(function, **options):
    return torch.compile(function, backend="bitlathe", **options)


def test_a_dropout_that_drops_nothing_is_its_input():
    def write_through(x):
        y = x * 2
        for drop in (F.dropout, F.dropout2d, F.alpha_dropout):
            drop(y, 0.3, False).add_(1)
        F.dropout(x, 0.0, True).relu_()
        return y + x

    check(write_through, torch.randn(2, 3, 4, 5))


def test_images_stay_in_the_plan_when_a_dropout_is_written_through():
    layers = nn.Conv2d(32, 32, 3), nn.Dropout(), nn.Hardswish(inplace=True), nn.Conv2d(32, 32, 3)
    eager, x = bl.quantize(nn.Sequential(*layers).eval()), torch.randn(1, 32, 8, 8)
    model = bl.compile(copy.deepcopy(eager))
    assert error(planned(model, x), eager(x)) < 1e-2
    assert all(choice.kernel != "pytorch" for choice in bl.explain(model, x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        if x.sum() > 1e9:
            x = -x
        try:
            return x.t().view(-1)
        except RuntimeError:
            return x.t().reshape(-1)


def test_a_model_runs_once_when_tracing_fails_after_a_break():
    model, x = bl.compile(Counting()), torch.randn(3, 4)
    for calls in (1, 2):
        assert torch.equal(model(x), x.t().flatten())
        assert model.calls == calls
    assert "plan.native" in [choice.kernel for choice in bl.explain(model, x)]


def test_a_failure_to_lower_leaves_the_graph_to_pytorch(monkeypatch):
    monkeypatch.setattr(plan, "optimize", lambda _: 1 / 0)
    eager, x = bl.quantize(mlp()), torch.randn(3, 64)
    model = bl.compile(copy.deepcopy(eager))
    assert torch.equal(model(x), eager(x))
    assert "could not be lowered: division by zero" in str(bl.explain(model, x))


def test_reductions_keep_their_precision_at_any_length_and_offset():
    def reductions(x):
        image = x.view(1, 1, -1, 4).permute(0, 3, 1, 2)
        return x.mean(), x.var(), x.norm(), x.log_softmax(-1)[:, :4], image.mean((2, 3))

    function = compiled(reductions, dynamic=True)
    for length in (40, 1 << 22):
        x = torch.full((1, length), 1000.7)
        x[:, ::8] += 1
        for ours, exact in zip(planned(function, x), reductions(x.double()), strict=True):
            assert error(ours, exact) < 3e-6


@pytest.mark.parametrize(
    "refused",
    [
        lambda x: (y := x * 2).add_(y.T),
        lambda x: F.layer_norm(x, (4,), x[0].half()),
        lambda x: x.half().masked_fill(x > 0, -1e9),
    ],
)
def test_what_torch_refuses_is_refused(refused):
    for function in (refused, compiled(refused)):
        with pytest.raises(RuntimeError):
            function(torch.randn(4, 4))


def test_memory_that_was_freed_is_not_read():
    model, x = bl.compile(bl.quantize(mlp())), torch.randn(4, 64)[1:]
    planned(model, x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage was freed"):
        model(x)
    model[0].bias.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage was freed"):
        model(torch.randn(3, 64))
