"""The switch that lets backward passes round their gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ROUNDS_GRADIENTS = ContextVar("rounds_gradients", default=False)


@contextmanager
def round_gradients(enabled: bool = True) -> Iterator[None]:
    """Multiply in int8 in the backward passes of quantized linear layers that run in this block.

    Gradients and weights each get a scale for every 256 outputs, and the gradient of a layer that
    is shaped like an output head keeps 16 bits. It holds for the calling thread, on a CPU.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, not {enabled!r}")
    token = ROUNDS_GRADIENTS.set(enabled)
    try:
        yield
    finally:
        ROUNDS_GRADIENTS.reset(token)
