"""Elementwise modes on four million elements, beside torch's ways of doing the same."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import bitlathe as bl
from bitlathe.bench import peers
from bitlathe.bench.results import MILLISECONDS, Result, against_first
from bitlathe.bench.suites import Options
from bitlathe.bench.timing import median_seconds
from bitlathe.formats.names import dtype_name

ELEMENTS = 4_000_000
# Scales like these make many near-ties, which are the hardest case for exact rounding.
X, Y, OUT = (("quint8", *grid) for grid in ((0.02, 120), (0.03, 131), (0.06, 128)))

TORCH_QUANTIZED = {"add": "add", "mul": "mul", "fuse_add_relu": "add_relu"}
TORCH_FLOAT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "fuse_add_tanh": lambda x, y: x.add_(y).tanh_(),
    "fuse_add_sigmoid": lambda x, y: x.add_(y).sigmoid_(),
    "log_sum_exp": lambda x, y: torch.logaddexp(x, y, out=x),
}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
COMPARED = (*FLOATS, torch.int32, torch.int16, torch.int8, torch.bool)
COMPARISONS = {"lt": "lt", "leq": "le", "eq": "eq", "neq": "ne"}  # and torch's names


def run(options: Options) -> Iterator[Result]:
    seconds = options.patience / 2
    with warnings.catch_warnings(action="ignore"):  # torch's quantized tensors are deprecated
        results = list(_quantized(2 * seconds))
    yield from results
    for dtype in COMPARED:
        x, y = ((torch.randn(ELEMENTS) * 30).to(dtype) for _ in range(2))
        for mode in COMPARISONS if dtype.itemsize == 1 else ("lt",):  # bytes are the closest race
            yield _bool_valued(mode, (x, y), seconds)
        for mode in ("isnan", "isinf") if dtype in FLOATS[:2] else ():
            yield _bool_valued(mode, (x,), seconds)


def _quantized(seconds: float) -> Iterator[Result]:
    ours = [
        bl.QTensor(torch.randint(256, (ELEMENTS,), dtype=torch.uint8), bl.QType(*described))
        for described in (X, Y)
    ]
    for mode in (*TORCH_QUANTIZED, *TORCH_FLOAT):
        work = partial(bl.ops.elementwise, mode, *ours, out_type=bl.QType(*OUT))
        works, skipped = peers.recruit({"torch": partial(_torch_way, mode, *ours)})
        with bl.limit_isa("reference"):
            exact = work().codes
        codes = {name: peer().int_repr() for name, peer in works.items()}
        codes["bitlathe"] = work().codes
        figures = {
            name: {"inexact": float((c != exact).float().mean())} for name, c in codes.items()
        }
        times = median_seconds({**works, "bitlathe": work}, seconds)
        yield against_first(f"{mode}, quint8", MILLISECONDS, times, figures, skipped)


def _torch_way(mode: str, *operands: bl.QTensor) -> Callable[[], Tensor]:
    def quantize(values: Tensor, qtype: bl.QType) -> Tensor:
        return torch.quantize_per_tensor(values, qtype.scale, qtype.zero_point, torch.quint8)

    out = bl.QType(*OUT)
    try:
        x, y = (quantize(operand.dequantize(), operand.qtype) for operand in operands)
        if mode in TORCH_QUANTIZED:
            operator = getattr(torch.ops.quantized, TORCH_QUANTIZED[mode])
            work = partial(operator, x, y, out.scale, out.zero_point)
            work()  # some builds have the operator, and no engine for it
            return work
    except (AttributeError, RuntimeError) as error:
        raise peers.Unavailable(f"this PyTorch cannot run it: {error}") from error
    return lambda: quantize(TORCH_FLOAT[mode](x.dequantize(), y.dequantize()), out)


def _bool_valued(mode: str, operands: tuple[Tensor, ...], seconds: float) -> Result:
    works = {
        "torch": partial(getattr(torch, COMPARISONS.get(mode, mode)), *operands),
        "bitlathe": partial(bl.ops.elementwise, mode, *operands),
    }
    work = f"{mode}, {dtype_name(operands[0].dtype)}"
    return against_first(work, MILLISECONDS, median_seconds(works, seconds))
