"""Running a plan one node at a time, with a clock around each."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import prod
from time import perf_counter
from typing import Any

from bitlathe.graph.memory import Frame, Memory
from bitlathe.graph.nodes import Attend, Call, Convolve, Linear, Multiply, Node, views_in
from bitlathe.graph.sizes import Size, size_of
from bitlathe.graph.stages import Fallback, NativeSegment
from bitlathe.jit.targets import Target


@dataclass
class Timing:
    """One node of a plan, on one set of sizes."""

    kernel: str
    problem: str
    shape: tuple[int, ...]  # rows, inputs and outputs of a product; else its first result's
    operations: int  # two for each multiplication of a matrix product
    nbytes: int  # that it reads and writes
    seconds: list[float] = field(default_factory=list)  # of each call


Profile = dict[tuple[Node, Any], Timing]  # in the order of running
PROFILE: ContextVar[Profile | None] = ContextVar("profile", default=None)


class TimedStage:
    """One node as a stage of its own. While `PROFILE` is set, plans are made of these."""

    def __init__(self, node: Node, work: Sequence[Any], memory: Memory, target: Target) -> None:
        self._node, self._sizes = node, memory.listed((*_product_of(node), _bytes_of(node)))
        self._stage = (
            Fallback(node, memory)
            if isinstance(node, Call)
            else NativeSegment(work, memory, target)
        )
        self.choices = self._stage.choices

    def __call__(self, frame: Frame) -> None:
        profile, sizes = PROFILE.get(), frame.geometries[self._sizes]
        assert profile is not None
        if (self._node, sizes) not in profile:
            profile[self._node, sizes] = Timing(*self._words(frame), *sizes)
        started = perf_counter()
        self._stage(frame)
        seconds = perf_counter() - started
        profile[self._node, sizes].seconds.append(seconds)

    def _words(self, frame: Frame) -> tuple[str, str]:
        """The kernel and its problem."""
        choice = self.choices(frame)[-1]
        if isinstance(self._node, Call):
            return choice.kernel, f"{choice.op} of {choice.problem}"
        if choice.op == "plan":  # no table chose its kernel
            return type(getattr(self._node, "kernel", self._node)).__name__.lower(), ""
        return choice.kernel, choice.problem


def _product_of(node: Node) -> tuple[tuple[Size, ...], Size]:
    """Its shape and operations. Attention counts as if no key were masked."""
    shape = next((view.shape for view in views_in(node.out)), ())
    if isinstance(node, Linear):
        shape = shape[0], node.weights[0].header.shape[-1], sum(out.shape[1] for out in node.out)
    elif isinstance(node, Multiply):
        shape = *node.x.shape, node.weights.shape[1]
    elif isinstance(node, Convolve):
        shape = shape[0], node.problem.geometry.columns, shape[1]
    elif isinstance(node, Attend) and node.key is not None and node.cache is None:
        depths = node.query.shape[3] + shape[3]
        return tuple(shape), size_of(2 * prod(shape[:3]) * node.key.shape[2] * depths)
    else:
        return tuple(shape), 0
    return shape, size_of(2 * prod(shape))


def _bytes_of(node: Node) -> Size:
    """A broadcast axis is read once. A table of embeddings counts only as the rows looked up."""
    views = dict.fromkeys(views_in(node))
    if not isinstance(node, Linear | Convolve):
        views = dict.fromkeys(view for view in views if not view.buffer.is_packed)
    return size_of(
        sum(
            view.dtype.itemsize
            * prod(size for size, step in zip(view.shape, view.strides, strict=True) if step != 0)
            for view in views
        )
    )
