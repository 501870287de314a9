"""`bl.compile` on modules."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import bitlathe as bl
from support.plans import left_to_pytorch, planned, thorough
from tiny_models import TOKENS, TiedModel, error, mlp, same_state


def twins(model, scheme="int8", **options):
    eager = bl.quantize(model.eval(), scheme, **options)
    return bl.compile(copy.deepcopy(eager)), eager


def test_a_model_is_one_native_call(isa):
    (model, eager), x = twins(mlp()), torch.randn(3, 64)
    assert error(model(x), eager(x)) < 1e-2
    choices = bl.explain(model, x)
    assert [choice.op for choice in choices] == ["plan", "loop", "linear", "loop", "linear"]
    assert {choice.target for choice in choices} == {isa}


@thorough
@pytest.mark.parametrize("scheme", ["int4", bl.Scheme("int8", hadamard=True, svd_rank=4)], ids=str)
def test_schemes_and_sizes(scheme):
    model, eager = twins(mlp(), scheme)
    for rows in (7, 2, 300, 0):
        x = torch.randn(64, rows).T
        torch.testing.assert_close(
            planned(model, x) if rows else model(x), eager(x), atol=0.02, rtol=0
        )


def test_it_works_in_place_and_leaves_the_state_alone():
    eager, x = bl.quantize(mlp()), torch.randn(3, 64)
    model = copy.deepcopy(eager)
    assert bl.compile(model) is model is bl.compile(model)
    planned(model, x)
    assert same_state(model, eager)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(duplicate(x), eager(x))


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match="not function.*torch.compile"):
        bl.compile(lambda x: x)


def test_a_bad_input_raises_the_models_own_error():
    with pytest.raises(ValueError, match="^the input has shape"):
        (model := bl.compile(bl.quantize(torch.nn.Linear(64, 32))))(torch.randn(3, 5))
    planned(model, torch.randn(3, 64))


def test_models_of_one_class_keep_their_own_weights():
    x, models = torch.randn(3, 64), [bl.quantize(mlp(seed)) for seed in (1, 2)]
    for model in models:
        assert error(planned(torch.compile(model, backend="bitlathe"), x), model(x)) < 1e-3


def test_changes_are_noticed():
    (model, _), x, other = twins(mlp(1)), torch.randn(3, 64), bl.quantize(mlp(2))
    model(x)
    model.load_state_dict(other.state_dict())
    assert error(planned(model, x), other(x)) < 1e-3
    for change in (
        lambda m: m[1].weight.data.mul_(2),
        lambda m: m[3].register_forward_hook(lambda *call: call[2] + 1),
        bl.dequantize,
    ):
        change(model), change(other)
        assert error(planned(model, x), other(x)) < 1e-3


def test_gradients_run_eagerly():
    (model, eager), x = twins(mlp()), torch.randn(3, 64, requires_grad=True)
    with torch.enable_grad(), pytest.warns(UserWarning, match="torch.no_grad") as warned:
        (expected,) = torch.autograd.grad(eager(x).sum(), x)
        for compiled in (model, torch.compile(eager, backend="bitlathe")):
            torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), x)[0], expected)
        assert "gradients are on" in str(bl.explain(model, x))
    assert [each.filename for each in warned if "no_grad" in str(each.message)] == [__file__]


def test_modes_and_limits():
    (model, eager), x = twins(mlp()), torch.randn(3, 64)
    with torch.inference_mode():
        assert error(planned(model, x), eager(x)) < 1e-3
        assert left_to_pytorch(model, x) == []
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(x), eager(x))
    with bl.limit_isa("reference"):
        assert torch.equal(model(x), eager(x))
        assert {choice.target for choice in bl.explain(model, x)} == {"reference"}


def test_threads_share_nothing():
    model, _ = twins(mlp())
    inputs = list(torch.randn(16, 3, 64))
    expected = [planned(model, x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(torch.no_grad()(model), inputs), expected))


def test_an_index_out_of_range_raises():
    model, eager = twins(TiedModel())
    with pytest.raises(IndexError, match="index 102 is out of range for a table of 100 rows"):
        model(TOKENS + 88)
    assert error(planned(model, TOKENS), eager(TOKENS)) < 1e-3


@thorough
def test_control_flow_that_depends_on_the_data():
    class Branching(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            return self[1](y[y[:, 0] > 0]) if x.sum() > 0 else y

    model, eager = twins(Branching(nn.Linear(64, 64), nn.Linear(64, 32)))
    for x in (torch.rand(9, 64), -torch.rand(9, 64)):
        torch.testing.assert_close(planned(model, x), eager(x), atol=1e-3, rtol=0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 5, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.body = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32))
        for vector in (
            *self.body[1].parameters(),
            self.body[1].running_mean,
            self.body[1].running_var,
        ):
            vector.data.uniform_(0.5, 2)

    def forward(self, image):
        x = self.stem(image)
        y = self.body(x)
        y += x
        return nn.functional.max_pool2d(y.relu_(), 2)


@pytest.mark.parametrize("flatten", [torch.Tensor.view, torch.Tensor.reshape])
def test_code_that_relies_on_torchs_strides(flatten):
    class Flattening(Residual):
        def forward(self, image):
            y = self.stem[0](image)
            flatten(y, (1, -1))[:, :5] = 9
            return y

    (model, eager), image = twins(Flattening(), layers={"stem.0": "int8"}), torch.randn(1, 3, 9, 9)
    assert error(planned(model, image), eager(image)) < 1e-3


def test_a_convolution_takes_its_batch_norm_residual_and_activation():
    (model, eager), image = twins(Residual(), layers={"stem.0": "int8"}), torch.randn(2, 3, 30, 37)
    assert error(planned(model, image), eager(image)) < 1e-3
    assert model(image).stride() == eager(image).stride()
    assert "then add mul add add relu" in str(bl.explain(model, image))
    assert left_to_pytorch(model, image) == []
    for each in (model, eager):
        each.body[1].running_mean += 1
    assert error(planned(model, image), eager(image)) < 1e-3
