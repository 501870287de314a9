"""Values and pointers of generated code. Using one writes instructions to its builder."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from bitlathe.jit.types import BOOL, F32, I16, I64, Type

if TYPE_CHECKING:
    from bitlathe.jit.builder import Builder

Operand: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"

# operation: its instruction for (float, signed, unsigned)
_INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", None, None),
    "//": (None, "sdiv", "udiv"),
    "%": (None, "srem", "urem"),
    "&": (None, "and", "and"),
    "|": (None, "or", "or"),
    "^": (None, "xor", "xor"),
    "<<": (None, "shl", "shl"),
    ">>": (None, "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}
_COLUMN = {"float": 0, "signed": 1, "unsigned": 2, "bool": 2}


def literal(number: float, type: Type) -> str:
    if type.is_float:
        if type == F32:  # LLVM wants the double that the float equals
            (number,) = struct.unpack("f", struct.pack("f", number))
        return f"0x{struct.pack('>d', number).hex()}"
    if not isinstance(number, int):
        raise TypeError(f"{number!r} is no {type}")
    return str(number % (1 << type.bits))


def _operator(symbol: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = self.builder.alike(*((other, self) if reflected else (self, other)))
        column = _COLUMN.get(left.type.kind)
        instruction = None if column is None else _INSTRUCTIONS[symbol][column]
        if instruction is None:
            raise TypeError(f"{left.type} has no {symbol}")
        result = BOOL if "cmp" in instruction else left.type
        return self.builder.emit(result, left.lanes, f"{instruction} {left}, {right.name}")

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar (one lane) or a vector of any width.

    Python numbers and scalars stretch to meet a vector; types never convert by themselves. Floats
    round once for each operator. Integers wrap, and `//` and `%` round toward zero.
    """

    builder: Builder
    type: Type
    lanes: int
    name: str

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    equals, differs = _operator("=="), _operator("!=")

    def __neg__(self) -> Value:
        if self.type.is_float:
            return self.builder.emit(self.type, self.lanes, f"fneg {self}")
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.type.is_float:
            return self.builder.intrinsic("fabs", self)
        return self.builder.maximum(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("a generated value is unknown while generating: use `when` or `select`")

    def __str__(self) -> str:
        return f"{self.type.spelled(self.lanes)} {self.name}"

    def __getitem__(self, lane: int) -> Value:
        if self.lanes == 1:
            return self
        return self.builder.emit(self.type, 1, f"extractelement {self}, i32 {lane}")

    def to(self, type: Type) -> Value:
        """Convert each lane. Integers wrap, and floats round to nearest even.

        From float to integer it truncates, and the value must fit: clamp first.
        """
        source, v = self.type, self.builder
        if source == type:
            return self
        if source.kind == "half":
            return v.primitive(f"{source.name}_to_f32", self).to(type)
        if type.kind == "half":
            return v.primitive(f"f32_to_{type.name}", self.to(F32))
        if source.is_float and type.is_float:
            instruction = "fpext" if type.bits > source.bits else "fptrunc"
        elif source.is_float:
            instruction = "fptosi" if type.is_signed else "fptoui"
        elif type.is_float:
            instruction = "sitofp" if source.is_signed else "uitofp"
        elif type.bits > source.bits:
            instruction = "sext" if source.is_signed else "zext"
        else:
            instruction = "trunc" if type.bits < source.bits else "bitcast"
        return v.emit(type, self.lanes, f"{instruction} {self} to {type.spelled(self.lanes)}")

    def view(self, type: Type) -> Value:
        """The same bits as lanes of another type."""
        lanes = self.lanes * self.type.bits // type.bits
        if type.ir == self.type.ir:
            return replace(self, type=type)
        return self.builder.emit(type, lanes, f"bitcast {self} to {type.spelled(lanes)}")

    def shuffle(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """Pick lanes by number; those of `other` count on from this vector's."""
        picks = list(lanes)
        if len(picks) == 1 and other is None:
            return self[picks[0]]
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {lane}' for lane in picks)}>"
        second = self if other is None else other
        return self.builder.emit(self.type, len(picks), f"shufflevector {self}, {second}, {mask}")

    def split(self, lanes: int) -> list[Value]:
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address of elements of one type. Adding to it counts elements. No alignment is assumed."""

    builder: Builder
    type: Type
    name: str

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, elements: Index) -> Pointer:
        offset = self.builder.index(elements)
        name = self.builder.assign(f"getelementptr {self.type.ir}, {self}, {offset}")
        return replace(self, name=name)

    def view(self, type: Type) -> Pointer:
        return replace(self, type=type)

    @property
    def address(self) -> Value:
        return self.builder.emit(I64, 1, f"ptrtoint {self} to i64")

    def load(self, lanes: int = 1, *, count: Value | None = None) -> Value:
        """With `count`, touch at most that many elements; the other lanes are zero."""
        v = self.builder
        if count is None:
            return v.emit(self.type, lanes, f"load {self.type.spelled(lanes)}, {self}, align 1")
        result = v.variable(v.constant(0, self.type, lanes))
        with v.when(count >= lanes):
            result.value = self.load(lanes)
        with v.when(count < lanes):
            if v.target.has_masks and lanes > 1:
                spelled, mask = self.type.spelled(lanes), _first_lanes(count, lanes)
                name = f"@llvm.masked.load.{self.type.mangled(lanes)}.p0"
                v.declare(f"declare {spelled} {name}(ptr, i32, {BOOL.spelled(lanes)}, {spelled})")
                call = f"call {spelled} {name}({self}, i32 1, {mask}, {result.value})"
                result.value = v.emit(self.type, lanes, call)
            else:
                staging = v.stack(self.type, lanes)
                staging.store(result.value)
                staging.copy_from(self, count)
                result.value = staging.load(lanes)
        return result.value

    def store(self, value: Value, *, count: Value | None = None) -> None:
        """With `count`, touch at most that many elements."""
        v = self.builder
        if value.type != self.type:
            raise TypeError(f"cannot store {value.type} through a pointer to {self.type}")
        if count is None:
            v.write(f"store {value}, {self}, align 1")
            return
        with v.when(count >= value.lanes):
            self.store(value)
        with v.when(count < value.lanes):
            if v.target.has_masks and value.lanes > 1:
                spelled, mask = self.type.spelled(value.lanes), _first_lanes(count, value.lanes)
                name = f"@llvm.masked.store.{self.type.mangled(value.lanes)}.p0"
                v.declare(f"declare void {name}({spelled}, ptr, i32, {BOOL.spelled(value.lanes)})")
                v.write(f"call void {name}({value}, {self}, i32 1, {mask})")
            else:
                staging = v.stack(self.type, value.lanes)
                staging.store(value)
                self.copy_from(staging, count)

    def copy_from(self, source: Pointer, count: Index) -> None:
        """An element at a time: for tails."""
        with self.builder.loop(count) as i:
            (self + i).store((source + i).load())

    def prefetch(self, *, level: int = 1) -> None:
        """Ask for this line in that cache level. Any address is safe."""
        self.builder.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.builder.write(f"call void @llvm.prefetch.p0({self}, i32 0, i32 {4 - level}, i32 1)")


def _first_lanes(count: Value, lanes: int) -> Value:
    """A mask of that many lanes: fewer than all, or none if `count` is negative."""
    v = count.builder
    return v.constant(range(lanes), I16) < v.maximum(count, 0).to(I16)


@dataclass(eq=False)
class Variable:
    """A value that loops and branches may change. It ends up in a register."""

    _slot: Pointer
    _lanes: int

    @property
    def value(self) -> Value:
        return self._slot.load(self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(self._slot.builder.broadcast(value, self._lanes))
