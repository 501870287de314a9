"""Modules of every cell, and comparing their nested results."""

from functools import partial

import torch
from torch.nn.utils.rnn import PackedSequence

import bitlathe as bl

MODULES = {
    "rnn_tanh": bl.nn.RNN,
    "rnn_relu": partial(bl.nn.RNN, nonlinearity="relu"),
    "rnn_sigmoid": partial(bl.nn.RNN, nonlinearity="sigmoid"),
    "lstm": bl.nn.LSTM,
    "lstm_projected": partial(bl.nn.LSTM, proj_size=18),
    "gru": bl.nn.GRU,
    "gru_two_part": partial(bl.nn.GRU, linear_before_reset=False),
}


def leaves(results):
    if isinstance(results, PackedSequence):
        return [results.data]
    if isinstance(results, torch.Tensor):
        return [results]
    return [leaf for part in results for leaf in leaves(part)]


def error(actual, expected):
    """The largest relative error among the tensors of two results."""
    pairs = list(zip(leaves(actual), leaves(expected), strict=True))
    assert all(a.shape == e.shape for a, e in pairs)
    errors = [
        (a.double() - e.double()).norm() / e.double().norm().clamp(min=1e-20) for a, e in pairs
    ]
    return torch.stack(errors).max().item()


def with_gradients(module, *arguments):
    """The results, then the gradients of a fixed mix of them for all that wants one."""
    results = leaves(module(*arguments))
    loss = sum((each * torch.arange(each.numel()).view(each.shape).cos()).sum() for each in results)
    wanted = [each for each in (*leaves(arguments), *module.parameters()) if each.requires_grad]
    return [*results, *torch.autograd.grad(loss, wanted)]


def random_state(module, *batch):
    count = module.num_layers * (1 + module.bidirectional)
    h = torch.randn(count, *batch, module.proj_size or module.hidden_size).tanh().requires_grad_()
    if not isinstance(module, torch.nn.LSTM):
        return h
    return h, torch.randn(count, *batch, module.hidden_size, requires_grad=True)


def packed(lengths, inputs):
    sequences = [torch.randn(length, inputs, requires_grad=True) for length in lengths]
    return torch.nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False)
