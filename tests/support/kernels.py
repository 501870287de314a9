"""Small generated functions for tests of the builder."""

import torch

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.compiler import Module
from bitlathe.jit.launch import Program
from bitlathe.jit.targets import TARGETS
from bitlathe.jit.types import TYPE_OF


def mapped(isa, formula, out_dtype, *inputs, lanes=None):
    """`formula(v, *vectors)` over flat tensors of one length, a register at a time."""
    tensors = [*inputs, torch.zeros(len(inputs[0]), dtype=out_dtype)]
    arguments = Arguments("count", *map(str, range(len(tensors))))

    def generate(v):
        count = arguments.integer(v, "count")
        *sources, out = (
            arguments.pointer(v, str(i), TYPE_OF[tensor.dtype]) for i, tensor in enumerate(tensors)
        )
        width = lanes or v.lanes()
        with v.loop(0, count, width) as i:
            vectors = [(source + i).load(width, count=count - i) for source in sources]
            (out + i).store(formula(v, *vectors), count=count - i)

    program = Program.of(Module.generate(TARGETS[isa], {"mapped": generate}).load()["mapped"])
    program(arguments.pack(len(inputs[0]), *(tensor.data_ptr() for tensor in tensors)), 1)
    return tensors[-1]
