"""Seeded programs with broadcasting, views and in-place operators, against PyTorch."""

import random

import pytest
import torch

from support import THOROUGH
from support.plans import check

_GRAPHS = 70 if THOROUGH else 4
_STATEMENTS = [
    "{new} = {a} + {b}",
    "{new} = {a} * {b} * 0.5",
    "{new} = torch.where({a} > 0.1, {a}, {b})",
    "{new} = -{a}.relu()",
    "{new} = {a} - {a}.mean({axis}, keepdim=True)",
    "{new} = {a}.amax({axis}, keepdim=True)",
    "{new} = {a}.softmax({axis})",
    "{new} = {a}.cumsum({axis})",
    "{new} = {a}.flip({axis})",
    "{new} = {a}.roll(2, {axis})",
    "{new} = {a}.cummax({axis}).values",
    "{new} = {a}.index_select({axis}, torch.arange(1, -1, -1))",
    "{new} = {a}.transpose({axis}, -1)",
    "{new} = {a}.reshape(-1, *{a}.shape[:-1])",
    "{new} = {a}.reshape({a}.shape[0] * 2, -1, {a}.shape[2])",
    "{new} = {a}[:, 1:, ::2]",
    "{new} = {a}.narrow({axis}, 0, 1)",
    "{new} = {a}.contiguous()",
    "{new} = torch.cat([{a}, {b}], {axis})",
    "{new} = {a}.add_({b}.clone())",
    "{new} = {a}.tanh_()",
    "{new} = {a}; {a}[:, :1] = 0.25",
]


def program(seed, inputs):
    """Statements are drawn until one runs. Few results are returned, so the others can fuse."""
    draw, lines = random.Random(seed), []
    values = {f"x{n}": x.clone() for n, x in enumerate(inputs)}
    while len(lines) < 12:
        names, new = list(values), f"v{len(lines)}"
        a, b = names[-draw.choice([1, 1, 1, 2, 3])], draw.choice(names)
        line = draw.choice(_STATEMENTS).format(new=new, a=a, b=b, axis=draw.randrange(3))
        try:
            exec(line, {"torch": torch}, values)
        except (RuntimeError, IndexError):
            continue
        if values[new].numel():
            lines.append(line)
        else:
            del values[new]
    lines.append(f"return {new}, {draw.choice(list(values))}")
    return "\n    ".join(["def run(x0, x1, x2):", *lines])


@pytest.mark.parametrize("seed", range(_GRAPHS))
def test_random_graph(seed):
    inputs = torch.randn(4, 6, 18), torch.randn(18, 6, 1).permute(2, 1, 0), torch.randn(4, 1, 1)
    source, namespace = program(seed, inputs), {"torch": torch}
    print(source)
    exec(source, namespace)
    check(namespace["run"], *inputs, dynamic=seed % 3 == 0)
