"""The GPU's rows for each operator's table."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch

from bitlathe.dispatch import Candidate, OneOf, Requirement
from bitlathe.dispatch.cuda import ADA, CUDA, HOPPER, OnCuda
from bitlathe.kernels.gpu import checks
from bitlathe.kernels.gpu.products import FP8, FP16, INT8, Product
from bitlathe.kernels.requirements import F32_OR_HALF, Multiplication


@dataclass(frozen=True)
class BareScales:
    def objection(self, problem: Multiplication, /) -> str | None:
        if problem.weights.offset or problem.weights.scale_dtype != torch.float32:
            return f"weights are {problem.weights}; needs float32 scales and no offsets"
        return None


@dataclass(frozen=True)
class Unrounded:
    def objection(self, problem: Multiplication, /) -> str | None:
        if problem.route.largest is not None:
            return f"route {problem.route.name} rounds each patch"
        return None


@dataclass(frozen=True)
class RoundedByType:
    """These kernels multiply in the input's own type."""

    def objection(self, problem: Any, /) -> str | None:
        if problem.route.in_bfloat16 and problem.dtype != torch.bfloat16:
            return "route bf16 needs bfloat16 inputs here"
        return None


def _builder(module: str, *arguments: object) -> Callable[[Any], Any]:
    """A module's `build`, imported when it is first wanted, and Triton with it."""
    return lambda problem: import_module(f"{__package__}.{module}").build(*arguments, problem)


_ROW_WISE: list[Requirement[Any]] = [FP8, OneOf("dtype", (torch.bfloat16,)), BareScales()]
# A name, the product, the function of `slabs.py` for many rows, the card, and what else they need.
_MATMULS: list[tuple[str, Product | None, str, OnCuda, list[Requirement[Any]]]] = [
    ("int8", INT8, "in_triton", OnCuda(), [INT8]),
    ("fp8_row_wise", FP8, "row_wise", OnCuda(HOPPER), _ROW_WISE),
    ("fp8", FP8, "in_triton", OnCuda(HOPPER), [FP8]),
    ("fp8_tensor_wise", FP8, "tensor_wise", OnCuda(ADA), [FP8]),
    ("fp16", FP16, "in_triton", OnCuda(), [FP16]),
    ("floats", None, "as_floats", OnCuda(), [RoundedByType()]),
]


def _candidate(
    name: str, build: Callable[[Any], Any], check: Any, card: OnCuda, *needs: Requirement[Any]
) -> Candidate[Any, Any]:
    return Candidate(f"{name}.{CUDA}", build, (card, *needs), CUDA, partial(check, card))


def _matmuls(prefix: str, module: str, check: Any) -> list[Candidate[Any, Any]]:
    return [
        _candidate(
            f"{prefix}.{name}",
            _builder(module, product, multiply),
            check,
            card,
            *needs,
            F32_OR_HALF,
        )
        for name, product, multiply, card, needs in _MATMULS
    ]


LINEAR = _matmuls("linear", "linear", checks.linear)
CONV = [
    _candidate(
        "conv.float_filter",
        _builder("conv", None, None),
        checks.conv,
        OnCuda(),
        Unrounded(),
        RoundedByType(),
        F32_OR_HALF,
    ),
    *_matmuls("conv.patches", "conv", checks.conv),
]
LOOKUP = [_candidate("lookup", _builder("lookup"), checks.lookup, OnCuda(), F32_OR_HALF)]
ELEMENTWISE = [_candidate("elementwise", _builder("elementwise"), checks.elementwise, OnCuda())]
