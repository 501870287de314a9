"""A card that is not there: CPU tensors are dispatched as if they were on it."""

from dataclasses import replace

from bitlathe.dispatch import ISA_LIMIT, Table, cuda
from bitlathe.dispatch.probation import Probation
from bitlathe.kernels.tables import conv, linear
from bitlathe.ops import _arrays, _linear, _registry


def unchecked(monkeypatch):
    """Kernels run without their self-check, so that a test sees any failure of theirs."""
    monkeypatch.setattr(Probation, "run", lambda self, _, apply, check: apply(self.kernel))


def pretend(monkeypatch, capability, processors):
    """Returns a function to call afterwards, which drops the kernels prepared meanwhile."""
    from bitlathe.kernels.gpu import tiling

    def choose(table, problem):
        if ISA_LIMIT.get() != "reference" and problem.device == "cpu":
            problem = replace(problem, device="cuda")
        return table._build_best(problem)

    def settle_route(name, weights, _device):
        return linear.settle_route(name, weights, "cuda")

    def forget():
        _arrays._prepare.cache_clear()
        _arrays.PREDICATE_CALLS.clear()
        _registry._kernels_for.cache_clear()

    monkeypatch.setattr(Table, "choose", choose)
    for module in (_linear, conv):
        monkeypatch.setattr(module, "settle_route", settle_route)
    monkeypatch.setattr(cuda, "capability", lambda: capability)
    monkeypatch.setattr(cuda, "capability_of", lambda _: cuda.capability())
    monkeypatch.setattr(tiling, "is_hopper", lambda _: cuda.capability() == cuda.HOPPER)
    monkeypatch.setattr(tiling, "processors", lambda _: processors)
    forget()
    return forget
