"""Print a digest of the IR that a broad sample of calls generates, a line for each call and target.

Run it before and after a refactor, and compare the two outputs: the lines that differ are the
kernels that changed. Nothing is compiled or run, so every target works on every processor.

    python scripts/digest_ir.py [--keep FOLDER] [TARGET ...]
"""

import argparse
import hashlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import bitlathe as bl
from bitlathe.bench.check import CASES
from bitlathe.formats.routes import ROUTES
from bitlathe.jit import compiler, host, launch, self_check
from bitlathe.jit.compiler import Module
from bitlathe.jit.targets import TARGETS

USUAL_TARGETS = ["avx2", "avx512_vnni", "amx", "neon_i8mm"]
SCHEMES = {
    **{f"int8, route {route}": bl.Scheme("int8", matmul=route) for route in ROUTES},
    **{name: bl.Scheme(name) for name in ("int4", "int3", "nf4", "fp8", "bf16")},
    "int8, rotated": bl.Scheme("int8", hadamard=True),
    "int4, low rank": bl.Scheme("int4", svd_rank=2),
}
CONVOLUTIONS = {
    "pointwise": {"kernel_size": 1},
    "strided": {"kernel_size": 3, "stride": 2},
    "depthwise": {"kernel_size": 3, "groups": 32},
}


def linear(scheme: bl.Scheme) -> None:
    weight = bl.QWeight.from_float(torch.randn(16, 256), scheme)
    bl.ops.linear(torch.randn(20, 256), weight)


def convolution(settings: dict[str, int]) -> None:
    bl.quantize(torch.nn.Conv2d(32, 32, **settings))(torch.randn(1, 32, 8, 8))


def gemm(dtype: torch.dtype) -> None:
    bl.blas.gemm(*torch.ones(2, 8, 8, dtype=dtype))


def calls() -> Iterator[tuple[str, Callable[[], object]]]:
    for name, scheme in SCHEMES.items():
        yield f"linear, {name}", partial(linear, scheme)
    for name, settings in CONVOLUTIONS.items():
        yield f"conv, {name}", partial(convolution, settings)
    for dtype in (torch.float16, torch.bfloat16):
        yield f"blas, {dtype} gemm", partial(gemm, dtype)
    for case in CASES:
        yield case.name, case.run


def intercept_modules() -> list[Module]:
    """From now on, generated modules land in this list, and launching them does nothing."""
    modules: list[Module] = []

    def load(module: Module) -> dict[str, int]:
        modules.append(module)
        return dict.fromkeys(module.functions, 0)

    Module.load, compiler.fingerprint = load, lambda generators: None
    launch._entry_point = lambda runtime: lambda *arguments: None
    host.objection = self_check.objection = lambda target: None
    return modules


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", default=USUAL_TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--keep", type=Path, help="write the IR itself to this folder")
    options, modules = parser.parse_args(), intercept_modules()
    for target in options.targets:
        for name, call in calls():
            torch.manual_seed(0)
            with bl.limit_isa(target), torch.no_grad():
                call()
            ir = "\n".join(module.ir for module in modules)
            modules.clear()
            if not ir:  # an earlier call generated all of its kernels
                continue
            digest, lines = hashlib.sha256(ir.encode()).hexdigest()[:12], ir.count("\n")
            print(f"{digest} {lines:6} lines  {target}: {name}")
            if options.keep:
                options.keep.mkdir(parents=True, exist_ok=True)
                stem = re.sub(r"\W+", "_", f"{target} {name}")
                (options.keep / f"{stem}.ll").write_text(ir)


if __name__ == "__main__":
    main()
