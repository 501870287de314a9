"""Before a target is first used, its primitives must agree with their portable definitions."""

import warnings
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch

from bitlathe.compat.torch import unobserved
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.launch import Program
from bitlathe.jit.targets import Target
from bitlathe.jit.targets.matrix_unit import TILE_PRODUCTS, TILE_ROW_BYTES, TILE_ROWS, MatrixUnit
from bitlathe.jit.targets.portable import PORTABLE, PRIMITIVES
from bitlathe.jit.types import BF16, F16, F32, I8, I16, I32, U8, U16, Type
from bitlathe.jit.values import Pointer, Value

_ARGUMENTS = Arguments("samples", "out")
_BYTES = TILE_ROWS * TILE_ROW_BYTES  # of each operand's samples, and room for each result
_ON_TILES = {f"{primitive} on tiles": primitive for primitive in TILE_PRODUCTS}

Draw = Callable[[Type], Value]  # the next operand: a register of random bits


def _four_registers(draw: Draw) -> tuple[Value]:
    """I32 just inside and just outside the range of a byte."""
    return (draw(I8).to(I32) * 3,)


def _two_pairs(draw: Draw) -> tuple[Value, ...]:
    sums, unsigned, signed = draw(I32), draw(U8), draw(I8)
    return sums, unsigned, unsigned ^ 1, signed >> 2, signed >> 3


def _small_integers(draw: Draw) -> tuple[Value, ...]:
    """As floats. Their sums are exact, however a target rounds."""
    return draw(I32).to(I16).to(F32), draw(I16).to(I8).to(BF16), draw(I16).to(I8).to(BF16)


# How to make each primitive's operands from random bits, within its contract.
_OPERANDS: dict[str, Callable[[Draw], tuple[Value, ...]]] = {
    "dot2_int16": lambda draw: (draw(I32), draw(I16), draw(I16)),
    "dot2_bytes": lambda draw: (draw(I16), draw(U8) & 127, draw(I8)),
    "dot4_unsigned": lambda draw: (draw(I32), draw(U8), draw(I8)),
    "dot4_paired": lambda draw: (draw(I32), draw(U8), draw(I8) >> 1),
    "dot4_signed": lambda draw: (draw(I32), draw(I8), draw(I8)),
    "dot8_bounded": _two_pairs,
    "dot8_square": lambda draw: (draw(I32), draw(U8), draw(I8)),
    "dot2_bf16": _small_integers,
    "look_up_bytes": lambda draw: (draw(U8).shuffle(range(16)), draw(U8) & 15),
    "saturate_to_i8": _four_registers,
    "saturate_to_u8": _four_registers,
    "pin": lambda draw: (draw(I32),),
    "f16_to_f32": lambda draw: ((draw(I32).to(U16) & 0xFBFF).view(F16),),  # no NaN
    "f32_to_f16": lambda draw: (draw(I32).to(F32) * 2.0**-15,),
}


@cache
def objection(target: Target) -> str | None:
    """Runs the target's code: ask only once the processor is known to have its features."""
    if reason := target.permit():
        return reason
    wrong = disagreements(target)
    if not wrong:
        return None
    reason = f"its {', '.join(wrong)} gave wrong results in the self-check"
    warnings.warn(f"bitlathe will not use {target.name}: {reason}", RuntimeWarning, stacklevel=2)
    return reason


def disagreements(target: Target) -> list[str]:
    names = [name for name in PRIMITIVES if target.primitives[name] is not PRIMITIVES[name]]
    names += _ON_TILES if target.matrix_unit else []
    if not names:
        return []
    ours, expected = (_results(each, names, target.vector_bits) for each in (target, PORTABLE))
    return [name for name, a, b in zip(names, ours, expected, strict=True) if (a != b).any()]


def _results(target: Target, names: list[str], vector_bits: int) -> np.ndarray:
    samples = np.random.default_rng(0).integers(0, 256, (3, _BYTES), dtype=np.uint8)
    samples[1:, :256] = np.repeat([[255, 255, 128, 127], [127, 128, 128, 127]], 64, axis=1)
    out = np.zeros((len(names), _BYTES), dtype=np.uint8)
    generator = partial(_generate, names, vector_bits)
    program = Program.compile(target, {"self_check": generator})
    # As tensors, like all that a kernel is given.
    tensors = unobserved(lambda: (torch.from_numpy(samples), torch.from_numpy(out)))
    program(_ARGUMENTS.pack(*(tensor.data_ptr() for tensor in tensors)), 1)
    return out


def _generate(names: list[str], vector_bits: int, v: Builder) -> None:
    samples, out = (_ARGUMENTS.pointer(v, name, U8) for name in _ARGUMENTS.names)
    for index, name in enumerate(names):
        if name in _ON_TILES:
            _multiply_tiles(v, _ON_TILES[name], samples, out + index * _BYTES)
            continue
        with v.loop(0, _BYTES, vector_bits // 8) as offset:
            operands = _OPERANDS[name](_drawing(samples + offset, vector_bits))
            (out + index * _BYTES + offset).store(v.primitive(name, *operands).view(U8))


def _drawing(samples: Pointer, vector_bits: int) -> Draw:
    rows = iter(range(3))
    return lambda type: (samples + next(rows) * _BYTES).view(type).load(vector_bits // type.bits)


def _multiply_tiles(v: Builder, primitive: str, samples: Pointer, out: Pointer) -> None:
    unit, operands = (v.target.matrix_unit or MatrixUnit)(v), v.stack(U8, 3 * _BYTES)
    with v.loop(0, _BYTES, TILE_ROW_BYTES) as offset:
        drawn = _OPERANDS[primitive](_drawing(samples + offset, 8 * TILE_ROW_BYTES))
        for tile, line in enumerate(drawn):
            (operands + tile * _BYTES + offset).store(line.view(U8))
    with unit.configured([(TILE_ROWS, TILE_ROW_BYTES)] * 3):
        for tile in range(3):
            unit.load(tile, operands + tile * _BYTES, TILE_ROW_BYTES)
        unit.dot(primitive, 0, 2, 1)
        unit.store(0, out, TILE_ROW_BYTES)
