"""The vector builder: a kernel states its arithmetic against it, and it writes LLVM IR.

Python loops unroll while generating; `loop` and `when` are the only control flow that runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING

from bitlathe.jit.types import F32, I32, I64, Type
from bitlathe.jit.values import Index, Operand, Pointer, Value, Variable, literal

if TYPE_CHECKING:
    from bitlathe.jit.targets.target import Target

# Adding this to a float under 2**22 leaves its nearest integer, ties to even, in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
# A team has this many counters of claimed items, each in its own pair of cache lines.
QUEUES, QUEUE_SLOTS = 8, 16
COUNTER_BYTES = QUEUES * QUEUE_SLOTS * I64.size


class Builder:
    """Writes one function, which every thread of a team calls with the same arguments.

    void name(const int64 *arguments, int64 thread, int64 threads, int64 *step)
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.arguments = Pointer(self, I64, "%arguments")
        self.thread = Value(self, I64, 1, "%thread")
        self.threads = Value(self, I64, 1, "%threads")
        # The team's counters, which start at zero. The first is followed by what a barrier needs.
        self._step = Pointer(self, I64, "%step")
        self.declarations: dict[str, None] = {}  # in order, so that the text is reproducible
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._numbers = count()

    def lanes(self, type: Type = F32) -> int:
        """How many of these fill one of the target's registers."""
        return self.target.vector_bits // type.bits

    # Values

    def constant(self, numbers: float | Sequence[float], type: Type, lanes: int = 1) -> Value:
        """One number in every lane, or a lane for each number."""
        each = numbers if isinstance(numbers, Sequence) else [numbers] * lanes
        if len(each) == 1:
            return Value(self, type, 1, literal(each[0], type))
        elements = ", ".join(f"{type.ir} {literal(number, type)}" for number in each)
        return Value(self, type, len(each), f"<{elements}>")

    def index(self, value: Index) -> Value:
        return value.to(I64) if isinstance(value, Value) else self.constant(value, I64)

    def pointer(self, address: Value, type: Type) -> Pointer:
        return Pointer(self, type, self.assign(f"inttoptr {address} to ptr"))

    def broadcast(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.lanes != 1:
            raise TypeError(f"cannot stretch {value.lanes} lanes to {lanes}")
        vector = f"{value.type.spelled(lanes)} poison"
        return self.emit(value.type, lanes, f"insertelement {vector}, {value}, i32 0").shuffle(
            [0] * lanes
        )

    def join(self, parts: Sequence[Value]) -> Value:
        """One vector from a power of two of equal parts, scalars or vectors."""
        if len(parts) == 1:
            return parts[0]
        if parts[0].lanes == 1:
            vector = self.broadcast(parts[0], len(parts))
            for lane, part in enumerate(parts[1:], start=1):
                text = f"insertelement {vector}, {part}, i32 {lane}"
                vector = self.emit(vector.type, vector.lanes, text)
            return vector
        low, high = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        return low.shuffle(range(2 * low.lanes), high)

    def alike(self, *operands: Operand) -> list[Value]:
        """Give operands one width, and Python numbers the type of the others."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        type, lanes = values[0].type, max(value.lanes for value in values)
        if any(value.type != type for value in values):
            raise TypeError(f"operands differ in type: {[value.type for value in values]}")
        return [
            self.broadcast(operand, lanes)
            if isinstance(operand, Value)
            else self.constant(operand, type, lanes)
            for operand in operands
        ]

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self.stack(initial.type, initial.lanes), initial.lanes)
        variable.value = initial
        return variable

    def stack(self, type: Type, elements: int) -> Pointer:
        """A few elements of this thread's stack. Anything large belongs in scratch memory."""
        name, alignment = f"%slot{len(self._slots)}", self.target.vector_bits // 8
        self._slots.append(f"  {name} = alloca [{elements} x {type.ir}], align {alignment}")
        return Pointer(self, type, name)

    def zeros(self, type: Type, elements: int) -> Pointer:
        """That many, to be read only."""
        name, array = f"@zeros{elements * type.size}", f"[{elements * type.size} x i8]"
        self.declare(f"{name} = private constant {array} zeroinitializer, align 64")
        return Pointer(self, type, name)

    # Arithmetic beyond the operators

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        branches = self.alike(if_true, if_false)
        lanes = max(condition.lanes, branches[0].lanes)
        yes, no = (self.broadcast(branch, lanes) for branch in branches)
        return self.emit(yes.type, lanes, f"select {condition}, {yes}, {no}")

    def either(self, condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
        return Pointer(
            self, if_true.type, self.assign(f"select {condition}, {if_true}, {if_false}")
        )

    def minimum(self, a: Operand, b: Operand) -> Value:
        """`b` if either is NaN."""
        x, y = self.alike(a, b)
        return self.select(x < y, x, y)

    def maximum(self, a: Operand, b: Operand) -> Value:
        """`b` if either is NaN."""
        x, y = self.alike(a, b)
        return self.select(x > y, x, y)

    def multiply_add(self, a: Operand, b: Operand, c: Operand) -> Value:
        """`a * b + c`, rounded once where the target has a fused instruction."""
        return self.intrinsic("fmuladd", *self.alike(a, b, c))

    def nearest_integer(self, value: Value) -> Value:
        """F32 within +-2**22 to I32, ties to even. Anything else gives some harmless integer."""
        return (value + _ROUNDER).view(I32) - _ROUNDER_BITS

    def reduce(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Fold a power of two of lanes into a scalar, by halves."""
        while vector.lanes > 1:
            vector = combine(*vector.split(vector.lanes // 2))
        return vector

    def primitive(self, name: str, *operands: Value) -> Value:
        """An operation that targets do in their own way; `targets/portable.py` defines each."""
        return self.target.primitives[name](self, *operands)

    # Control flow

    @contextmanager
    def loop(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
        """Like `range`, with a positive step."""
        if stop is None:
            start, stop = 0, start
        counter = self.variable(self.index(start))
        with self.repeat(lambda: counter.value < stop):
            position = counter.value
            yield position
            counter.value = position + step

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Like `while`."""
        head, body, end = self._labels(3)
        self._enter(head)
        self._branch(condition(), body, end)
        yield
        self.write(f"br label %{head}")
        self._lines.append(f"{end}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, end = self._labels(2)
        self._branch(condition, body, end)
        yield
        self._enter(end)

    def share(self, total: Index) -> tuple[Value, Value]:
        """Where this thread's even share of `total` items starts and stops."""
        return self.thread * total // self.threads, (self.thread + 1) * total // self.threads

    @contextmanager
    def claim(
        self, total: Value, *, at_least: Index = 1, by_share: bool = False, singly: bool = False
    ) -> Iterator[Value]:
        """Loop over the items that this thread gets to first. A function can do this once.

        Threads take ever shorter runs, so a slow or busy core holds up no other. With `by_share`,
        each starts on its own `share` and only then helps with the others. Rows then stay with
        the core whose cache has them from the step before. Large items are best taken `singly`.
        """
        queues = self.minimum(self.threads, QUEUES) if by_share else self.index(1)
        parts = 2 * (self.threads // queues) if by_share else 2 * self.threads - 1
        first, stop = self.variable(self.index(0)), self.variable(self.index(0))
        with self.loop(queues) as turn:
            queue = (self.thread * queues // self.threads + turn) % queues
            start, end = queue * total // queues, (queue + 1) * total // queues
            counter = self._step + queue * QUEUE_SLOTS

            def take() -> Value:
                seen = start + self.emit(I64, 1, f"load atomic i64, {counter} monotonic, align 8")
                length = self.maximum(self.index(0) if singly else (end - seen) // parts, at_least)
                claiming = f"atomicrmw add {counter}, {length} monotonic"
                first.value = start + self.emit(I64, 1, claiming)
                stop.value = self.minimum(first.value + length, end)
                return first.value < end

            with self.repeat(take), self.loop(first.value, stop.value) as item:
                yield item

    def barrier(self) -> None:
        """Wait until every thread of the team is here. It is OpenMP's, so idle threads yield."""
        with self.when(self.threads > 1):
            self.run_alone((self._step + 1).load(), self._step)

    def run_alone(self, function: Value, block: Pointer, counters: Pointer | None = None) -> None:
        """Call the generated function at this address as a team of one. Claims need `counters`."""
        team = f"i64 0, i64 1, {'ptr null' if counters is None else counters}"
        self.write(f"call void {self.pointer(function, I64).name}({block}, {team})")

    def run_together(self, function: Value, block: Pointer, counters: Pointer) -> None:
        """Call it as this member of this team. It may wait only if `counters` were renewed."""
        team = f"{self.thread}, {self.threads}, {counters}"
        self.write(f"call void {self.pointer(function, I64).name}({block}, {team})")

    def clear_counters(self, counters: Pointer, threads: Index) -> None:
        """Those that a team of this size claims by."""
        with self.loop(self.minimum(self.maximum(self.index(threads), 1), QUEUES)) as queue:
            (counters + queue * QUEUE_SLOTS).store(self.index(0))

    def renew(self, counters: Pointer) -> None:
        """Make these `COUNTER_BYTES` what a step starts with: zeros, and the team's barrier."""
        self.clear_counters(counters, self.threads)
        (counters + 1).store((self._step + 1).load(2))

    # Instructions, for values and targets

    def write(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.write(f"{name} = {instruction}")
        return name

    def emit(self, type: Type, lanes: int, instruction: str) -> Value:
        return Value(self, type, lanes, self.assign(instruction))

    def declare(self, declaration: str) -> None:
        self.declarations[declaration] = None

    def call(self, function: str, type: Type, lanes: int, *operands: Value) -> Value:
        result = type.spelled(lanes)
        parameters = ", ".join(operand.type.spelled(operand.lanes) for operand in operands)
        self.declare(f"declare {result} @{function}({parameters})")
        return self.emit(type, lanes, f"call {result} @{function}({', '.join(map(str, operands))})")

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """Call `llvm.name`, whose result is like its first operand."""
        type, lanes = operands[0].type, operands[0].lanes
        return self.call(f"llvm.{name}.{type.mangled(lanes)}", type, lanes, *operands)

    def definition(self, name: str) -> str:
        parameters = f"{self.arguments}, {self.thread}, {self.threads}, {self._step}"
        head = f'define void @{name}({parameters}) nounwind "no-builtins" {{'
        return "\n".join([head, *self._slots, *self._lines, "  ret void", "}"])

    def _labels(self, amount: int) -> list[str]:
        return [f"block{next(self._numbers)}" for _ in range(amount)]

    def _enter(self, label: str) -> None:
        self.write(f"br label %{label}")
        self._lines.append(f"{label}:")

    def _branch(self, condition: Value, body: str, otherwise: str) -> None:
        self.write(f"br {condition}, label %{body}, label %{otherwise}")
        self._lines.append(f"{body}:")
