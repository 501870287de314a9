"""Float modules against torch, the reference, ONNX Runtime and finite differences."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import bitlathe as bl
from support.guard import guarded
from support.recurrent import MODULES, error, leaves, packed, random_state, with_gradients

TORCH_HAS = [
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu"}),
    ("LSTM", {}),
    ("LSTM", {"proj_size": 5}),
    ("GRU", {}),
]


def pair(name, *sizes, **options):
    theirs, ours = (getattr(package, name)(*sizes, **options) for package in (nn, bl.nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("cell", MODULES)
def test_every_cell_trains_as_its_reference(cell):
    module = MODULES[cell](13, 37, 2, bidirectional=True)
    arguments = packed([2, 5, 3, 5, 1, 4, 2], 13), random_state(module, 7)
    fused = with_gradients(module, *arguments)
    with bl.limit_isa("reference"):
        assert {choice.target for choice in bl.explain(module, *arguments)} == {"reference"}
        assert error(fused, with_gradients(module, *arguments)) < 1e-5


def test_each_target_trains_as_the_reference(isa):
    module = MODULES["gru_two_part"](13, 37)
    for parameter in module.parameters():
        parameter.data = guarded(parameter.data)
    x = guarded(torch.randn(3, 9, 13)).requires_grad_()
    choices = bl.explain(with_gradients, module, x)
    assert [(c.op, c.target) for c in choices] == [("recurrent", isa), ("recurrent_backward", isa)]
    fused = with_gradients(module, x)
    with bl.limit_isa("reference"):
        assert error(fused, with_gradients(module, x)) < 1e-5


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("name", "own"), TORCH_HAS)
@pytest.mark.parametrize(
    ("options", "shape", "batch"),
    [
        ({}, (1, 1, 7), None),
        ({"num_layers": 3, "bias": False}, (4, 3, 7), (3,)),
        ({"num_layers": 2, "bidirectional": True, "batch_first": True}, (5, 4, 7), (5,)),
        ({"bidirectional": True, "batch_first": True}, (4, 7), ()),
        ({"num_layers": 2, "bidirectional": True}, [2, 5, 3], (3,)),
        ({"num_layers": 2, "dropout": 1.0}, (3, 2, 7), None),
    ],
)
def test_values_and_gradients_are_torchs(name, own, options, shape, batch):
    ours, theirs = pair(name, 7, 19, **own, **options)
    x = packed(shape, 7) if isinstance(shape, list) else torch.randn(shape, requires_grad=True)
    arguments = (x,) if batch is None else (x, random_state(ours, *batch))
    assert error(with_gradients(ours, *arguments), with_gradients(theirs, *arguments)) < 1e-5


@pytest.mark.parametrize("name", ["RNNCell", "LSTMCell", "GRUCell"])
@pytest.mark.parametrize(("batch", "bias"), [((3,), True), ((), False)])
def test_cells_are_torchs(name, batch, bias):
    ours, theirs = pair(name, 7, 19, bias)
    x, h, c = (torch.randn(*batch, width, requires_grad=True) for width in (7, 19, 19))
    for arguments in [(x,), (x, (h, c) if name == "LSTMCell" else h)]:
        assert error(with_gradients(ours, *arguments), with_gradients(theirs, *arguments)) < 1e-5


def test_the_cells_that_torch_lacks_have_single_steps():
    x = torch.randn(2, 7)
    for step, whole in [
        (bl.nn.RNNCell(7, 9, True, "sigmoid"), bl.nn.RNN(7, 9, 1, "sigmoid")),
        (bl.nn.GRUCell(7, 9, linear_before_reset=False), MODULES["gru_two_part"](7, 9)),
    ]:
        whole.load_state_dict({f"{key}_l0": value for key, value in step.state_dict().items()})
        assert torch.equal(step(x), whole(x[None])[0][0])


@pytest.mark.parametrize("cell", ["lstm_projected", "gru_two_part"])
@pytest.mark.parametrize(("hidden", "lengths"), [(24, [3, 1, 2] * 70), (230, [41, 7, 40, 3, 38])])
def test_threads_bands_and_batch_mates_change_no_bit(cell, hidden, lengths, threads):
    """The first size shares out sequences in several bands, the second units in several chunks."""
    options = {"proj_size": hidden - 5} if cell == "lstm_projected" else {}
    module, x = MODULES[cell](9, hidden, bidirectional=True, **options), packed(lengths, 9)
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(with_gradients(module, x))
    with bl.limit_isa("reference"):
        assert error(results[0], with_gradients(module, x)) < 1e-5
    assert all(
        torch.equal(results[0][0], each[0]) and error(each, results[0]) < 1e-5 for each in results
    )
    together, alone = (nn.utils.rnn.unpack_sequence(each)[0] for each in (module(x)[0], x))
    assert torch.equal(module(alone)[0], together)


def test_a_smaller_team_than_was_asked_for():
    script = (
        "import torch, bitlathe as bl\n"
        "torch.set_num_threads(7)\n"
        "ours, x = bl.nn.LSTM(8, 200), torch.randn(4, 3, 8)\n"
        "y = ours(x)[0]\n"
        "torch.set_num_threads(1)\n"
        "assert torch.equal(y, ours(x)[0])"
    )
    environment = {**os.environ, "OMP_THREAD_LIMIT": "2"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)


@pytest.mark.parametrize("cell", ["rnn_sigmoid", "lstm_projected", "gru_two_part"])
def test_gradients_match_finite_differences(cell):
    module, x = MODULES[cell](5, 20, bidirectional=True), torch.randn(4, 2, 5, requires_grad=True)
    leaves_in = [x, *module.parameters()]
    found = torch.autograd.grad(module(x)[0].sin().sum(), leaves_in)
    exact, wide = copy.deepcopy(module).double(), x.detach().double()
    for tensor, gradient in zip([wide, *exact.parameters()], found, strict=True):
        step, losses = torch.randn_like(tensor) * 1e-6, []
        with torch.no_grad():
            for move in (step, -2 * step, step):
                tensor += move
                losses.append(exact(wide)[0].sin().sum())
        slope = (losses[0] - losses[1]) / 2
        assert abs(slope - (gradient * step).sum()) < 1e-4 * gradient.norm() * 1e-6


@pytest.mark.parametrize(
    ("cell", "operator", "order", "attributes"),
    [
        ("gru_two_part", "GRU", [1, 0, 2], {"linear_before_reset": 0}),
        ("rnn_sigmoid", "RNN", [0], {"activations": ["Sigmoid"]}),
    ],
)
def test_the_cells_that_torch_lacks_are_onnx_runtimes(
    cell, operator, order, attributes, monkeypatch
):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    helper, runtime = pytest.importorskip("onnx").helper, pytest.importorskip("onnxruntime")
    runtime.disable_telemetry_events()
    module, x = MODULES[cell](6, 21), torch.randn(5, 3, 6)
    w, r, *biases = (
        p.detach().unflatten(0, (-1, 21))[order].flatten(0, 1) for p in module.parameters()
    )
    feeds = {"X": x, "W": w[None], "R": r[None], "B": torch.cat(biases)[None]}
    *inputs, output = (helper.make_tensor_value_info(name, 1, None) for name in [*feeds, "Y"])
    node = helper.make_node(operator, list(feeds), ["Y"], hidden_size=21, **attributes)
    graph = helper.make_graph([node], "cell", inputs, [output])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 14)])
    session = runtime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    (expected,) = session.run(None, {name: value.numpy() for name, value in feeds.items()})
    assert error(module(x)[0], torch.from_numpy(expected)[:, 0]) < 1e-5


def test_inference_gives_the_bits_of_training_and_leaves_its_operands_alone():
    module = bl.nn.LSTM(7, 19)
    x, state = torch.randn(3, 14, 4).permute(2, 0, 1)[..., ::2], random_state(module, 3)
    before = copy.deepcopy(state)
    with torch.inference_mode():
        inferred = module(x, state)
    assert error(inferred, module(x.contiguous(), state)) == 0
    assert error(state, before) == 0


def test_a_changed_weight_is_seen_at_once():
    (ours, theirs), x = pair("LSTM", 7, 19), torch.randn(3, 2, 7)
    ours(x)
    for module in (ours, theirs):
        module.weight_hh_l0.data.mul_(2)
    assert error(ours(x), theirs(x)) < 1e-5


def test_dropout_acts_only_in_training():
    (ours, theirs), x = pair("GRU", 7, 19, 2, dropout=0.5), torch.randn(3, 2, 7)
    assert error(ours(x), ours(x)) > 0.01
    assert error(ours.eval()(x), theirs.eval()(x)) < 1e-5


def test_second_derivatives_and_transforms():
    x = torch.randn(3, 2, 4, requires_grad=True)

    def penalty_gradients(module):
        (slope,) = torch.autograd.grad(module(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(module.parameters()))

    ours, theirs = pair("GRU", 4, 6)
    assert error(penalty_gradients(ours), penalty_gradients(theirs)) < 1e-5
    assert error(torch.func.vmap(ours, in_dims=1, out_dims=1)(x), theirs(x)) < 1e-5


def test_other_float_types():
    (ours, theirs), x = pair("LSTM", 7, 19), torch.randn(3, 2, 7)
    expected = with_gradients(theirs, x)
    with torch.autocast("cpu"):
        assert ours(x)[0].dtype == torch.bfloat16
        assert error(with_gradients(ours, x), expected) < 0.03
    for dtype, limit in [(torch.float64, 1e-5), (torch.bfloat16, 0.03)]:
        found = with_gradients(ours.to(dtype), x.to(dtype))
        assert {each.dtype for each in found} == {dtype}
        assert error(found, expected) < limit


def test_an_empty_batch_has_torchs_shapes():
    (ours, theirs), x = pair("GRU", 7, 19, 2), torch.randn(3, 0, 7)
    assert [each.shape for each in leaves(ours(x))] == [each.shape for each in leaves(theirs(x))]


def test_a_nan_stays_in_its_own_sequence():
    x = torch.randn(3, 2, 7)
    x[1, 0, 0] = torch.nan
    spoiled = bl.nn.LSTM(7, 19)(x)[0].isnan()
    assert spoiled[1:, 0].all() and not spoiled[0].any() and not spoiled[:, 1].any()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda m, x: bl.nn.RNN(3, 4, nonlinearity="gelu"), ValueError, "nonlinearity 'gelu'"),
        (lambda m, x: bl.nn.RNNCell(3, 4, True, "gelu"), ValueError, "nonlinearity 'gelu'"),
        (lambda m, x: bl.nn.GRU(3, 4, linear_before_reset="no"), ValueError, "True or False"),
        (lambda m, x: m(x, (torch.zeros(1, 3, 4),) * 2), RuntimeError, r"hidden.*\[1, 2, 4\]"),
        (lambda m, x: m(x, (torch.zeros(1, 2, 4), x)), RuntimeError, "cell state"),
        (lambda m, x: m(x, torch.zeros(2, 1, 2, 4)), TypeError, "pair"),
        (lambda m, x: bl.nn.GRUCell(3, 4)(x[0], torch.zeros(1, 4)), RuntimeError, "hidden state"),
        (lambda m, x: m(x[..., :2]), RuntimeError, "input_size 3"),
        (lambda m, x: m(x[None]), ValueError, "2 or 3 axes"),
        (lambda m, x: m(x[:0]), RuntimeError, "at least one step"),
        (lambda m, x: m(x.double()), ValueError, "float64"),
        (
            lambda m, x: m(nn.utils.rnn.PackedSequence(x[0], torch.tensor([2, 9]))),
            ValueError,
            "batch_sizes",
        ),
        (lambda m, x: (setattr(m, "bias_hh_l0", nn.Parameter(x[0, 0])), m(x)), ValueError, "bias"),
    ],
)
def test_bad_arguments_are_refused(call, kind, message):
    with pytest.raises(kind, match=message):
        call(bl.nn.LSTM(3, 4), torch.randn(5, 2, 3))


def test_gradients_that_have_no_memory():
    module, x = bl.nn.GRU(4, 4), torch.randn(2, 4, requires_grad=True)
    (lazy_zeros,) = torch.autograd.grad(module(x)[0].sgn().sum(), x)
    assert not lazy_zeros.any()
    batched, one_by_one = (
        torch.autograd.functional.jacobian(lambda x: module(x)[0], x, vectorize=vectorize)
        for vectorize in (True, False)
    )
    torch.testing.assert_close(batched, one_by_one)


def test_complex_numbers_and_onnx_get_torchs_own_code(monkeypatch):
    x = torch.randn(2, 3, dtype=torch.complex64)
    ours = bl.nn.RNN(3, 4, dtype=x.dtype)
    assert torch.equal(ours(x)[0], torch.nn.RNN.forward(ours, x)[0])
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    assert "bitlathe" not in make_fx(bl.nn.GRUCell(3, 4))(x.real).code
