"""Compile what the library would launch on a card, with no card, and report what came out.

    python -m support.ptx 90 [WORK]...

Triton either interprets or compiles for the life of a process, so the tests run this as another.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import bitlathe as bl
from bitlathe.formats.canonical import Header
from bitlathe.formats.panels import Panels
from bitlathe.formats.scheme import weight_format
from support import card


def _weight(outputs, inputs, weights, **settings):
    """Its memory is never touched, so it may be as large as a real layer's."""
    scheme, shape = bl.Scheme(weights, **settings), (outputs, inputs)
    header = Header(shape, torch.bfloat16, scheme, weight_format(scheme, shape))
    return bl.QWeight(header, torch.empty(Panels(header.format, shape).nbytes, dtype=torch.uint8))


def _linear(rows, inputs, outputs, weights, dtype=torch.bfloat16, **settings):
    x, bias = torch.empty(rows, inputs, dtype=dtype), torch.empty(outputs, dtype=dtype)
    bl.ops.linear(x, _weight(outputs, inputs, weights, **settings), bias)


def _embedding():
    bl.ops.embedding(torch.arange(5), _weight(1000, 512, "nf4"))


def _convolution():
    layer = bl.quantize(torch.nn.Conv2d(32, 64, 3, padding=1), bl.Scheme(matmul="int8"))
    layer.half()(torch.empty(1, 32, 8, 8, dtype=torch.float16))


def _elementwise():
    type = bl.QType("qint8", 0.1)
    x = bl.QTensor(torch.zeros(4096, dtype=torch.int8), type)
    bl.ops.elementwise("fuse_add_tanh", x, x, out_type=type)


WORK = {
    "many int8": partial(_linear, 4096, 4096, 12288, "int8", matmul="int8"),
    "many fp8": partial(_linear, 4096, 4096, 12288, "fp8", torch.float16, matmul="fp8"),
    "one output": partial(_linear, 300, 768, 1, "int8", torch.float32, matmul="int8"),
    "one int8": partial(_linear, 1, 8192, 28672, "int8"),
    "one int4": partial(_linear, 1, 8192, 28672, "int4"),
    "few int8": partial(_linear, 8, 4096, 4096, "int8", matmul="int8"),
    "few int4": partial(_linear, 8, 8192, 28672, "int4"),
    "embedding": _embedding,
    "convolution": _convolution,
    "elementwise": _elementwise,
}


class _Driver:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def compiled(architecture, works):
    """For each work, the kernels that it launches, by name."""
    run, found, launched = triton.JITFunction.run, {}, {}

    def compile_only(function, *arguments, warmup, **options):
        launched[function.__name__] = run(function, *arguments, warmup=True, **options)

    triton.runtime.driver.set_active(_Driver(architecture))
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(triton.JITFunction, "run", compile_only)
        card.unchecked(patch)
        card.pretend(patch, divmod(architecture, 10), 132)
        for name, work in works.items():
            work()
            found[name] = launched.copy()
            launched.clear()
    return found


def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    instructions = re.findall(r"^\s*(?:@!?%p\d+ )?([a-z]+\.[\w.:]+)", kernel.asm["ptx"], re.M)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "promotes": "maxNumImpreciseAcc = 128 " in kernel.asm["ttgir"],
        "instructions": sorted(set(instructions)),
    }


if __name__ == "__main__":
    architecture, *names = sys.argv[1:]
    kernels = compiled(int(architecture), {name: WORK[name] for name in names or WORK})
    report = {work: {name: describe(k) for name, k in own.items()} for work, own in kernels.items()}
    print(json.dumps(report, indent=1))
