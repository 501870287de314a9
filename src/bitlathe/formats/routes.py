"""Routes: how activations are rounded before they meet the weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Route:
    name: str
    limit: int | None  # activations become integers within +-limit; None leaves them as they are
    group: int | None = None  # inputs that share a scale; None for the whole row


ROUTES = {
    route.name: route
    for route in (
        Route("int8", limit=127),
        Route("int8_grouped", limit=127, group=32),
        Route("int16", limit=32767),
        Route("dequantize", limit=None),
    )
}

# Activations are scaled as if their peak were at least this, so that limit / peak stays finite.
SMALLEST_PEAK = 2.0**-110
