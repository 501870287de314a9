"""Primitives that several architectures spell alike."""

from dataclasses import replace

from bitlathe.jit.builder import Builder
from bitlathe.jit.targets.target import Primitive
from bitlathe.jit.types import BF16, F16, F32, U8
from bitlathe.jit.values import Value

_NATIVE_HALF = replace(F16, ir="half")
_NATIVE_BF16 = replace(BF16, ir="bfloat")


def pinned_in(constraint: str) -> Primitive:
    """`pin` as empty inline assembly, for the registers that this constraint letter names."""

    def pin(v: Builder, value: Value) -> Value:
        spelled = value.type.spelled(value.lanes)
        call = f'call {spelled} asm sideeffect "", "={constraint},0"({value})'
        return v.emit(value.type, value.lanes, call)

    return pin


def byte_shuffle(intrinsic: str, lanes: int) -> Primitive:
    """`look_up_bytes` from an instruction that looks within each 16 of a register's `lanes`."""

    def look_up(v: Builder, table: Value, indices: Value) -> Value:
        tables = table.shuffle(lane % 16 for lane in range(lanes))
        filled = indices.shuffle(lane % indices.lanes for lane in range(max(lanes, indices.lanes)))
        found = [v.call(intrinsic, U8, lanes, tables, part) for part in filled.split(lanes)]
        return v.join(found).shuffle(range(indices.lanes))

    return look_up


def bf16_dot(intrinsic: str) -> Primitive:
    def dot(v: Builder, sums: Value, a: Value, b: Value) -> Value:
        return v.call(intrinsic, F32, sums.lanes, sums, a.view(_NATIVE_BF16), b.view(_NATIVE_BF16))

    return dot


def _f16_to_f32(v: Builder, half: Value) -> Value:
    halves = _NATIVE_HALF.spelled(half.lanes)
    name = v.assign(f"bitcast {half} to {halves}")
    return v.emit(F32, half.lanes, f"fpext {halves} {name} to {F32.spelled(half.lanes)}")


def _f32_to_f16(v: Builder, value: Value) -> Value:
    halves = _NATIVE_HALF.spelled(value.lanes)
    name = v.assign(f"fptrunc {value} to {halves}")
    return v.emit(F16, value.lanes, f"bitcast {halves} {name} to {F16.spelled(value.lanes)}")


# For targets with conversion instructions; elsewhere LLVM would call a library for each lane.
NATIVE_F16: dict[str, Primitive] = {"f16_to_f32": _f16_to_f32, "f32_to_f16": _f32_to_f16}
