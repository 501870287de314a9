"""The steps of LoRAs."""

from dataclasses import replace

import torch

from bitlathe.graph.nodes import Adapters, LowRank
from bitlathe.graph.views import View
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu.low_rank import AdaptedLayer, Term, low_rank_steps
from bitlathe.kernels.problems.low_rank import LowRankProblem
from bitlathe.kernels.steps import Step
from bitlathe.kernels.tables.low_rank import LOW_RANK


def adapter_steps(node: LowRank) -> list[Step]:
    problem = LowRankProblem(node.x.dtype, node.layers[0].downs[0].dtype, torch.float32)
    (choice, _), (rows, columns) = LOW_RANK.choose(problem), node.x.shape
    layers = [
        AdaptedLayer(out, out.shape[1], _terms(adapters))
        for out, adapters in zip(node.out, node.layers, strict=True)
    ]
    width = sum(term.rank for layer in layers for term in layer.terms)
    target, projections = TARGETS[choice.target], View.new(torch.float32, (rows, width))
    project, expand = low_rank_steps(target, problem, node.x, rows, columns, projections, layers)
    return [project, replace(expand, choices=[choice] * len(layers))]


def _terms(adapters: Adapters) -> list[Term]:
    return [
        Term(down, up, down.shape[0], adapters.scales.narrowed(0, index, 1))
        for index, (down, up) in enumerate(zip(adapters.downs, adapters.ups, strict=True))
    ]
