"""A picture of each layer's quantization error. It needs the `plot` extra."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe.bench.samples import Inputs, forward
from bitlathe.integrations.extras import require
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.models.calibration import evaluating
from bitlathe.models.sites import Site, find_sites
from bitlathe.models.watching import Watched, Watching
from bitlathe.nn._weight import QuantizedWeight

_KINDS = (".png", ".svg", ".pdf")
_MOST_LABELS = 60


def require_drawable(path: Path) -> None:
    """Find out now what drawing would find out after the measuring."""
    require("matplotlib", "plot")
    if path.suffix.lower() not in _KINDS:
        raise ValueError(f"cannot draw {path}: the name must end in {', '.join(_KINDS)}")
    if not path.absolute().parent.is_dir():
        raise FileNotFoundError(f"cannot draw {path}: there is no folder {path.parent}")


def layer_errors(
    original: Pretrained, quantized: Any, inputs: Inputs
) -> dict[str, tuple[float, float]]:
    """For each quantized layer, the relative error of its weight and of its output alone.

    The output's is what the weight's error makes of the float model's own inputs, or NaN.
    """
    coded = {place.key: place.value() for site in find_sites(quantized) for place in site.places}
    sites = [
        s for s in find_sites(original.model) if isinstance(coded.get(s.main.key), QuantizedWeight)
    ]
    squares = {site: torch.zeros(2) for site in sites}

    def matrices(site: Site) -> Tensor:
        """The float weight, then its error, as `[2, matrices, outputs, inputs]`."""
        weight, stored = site.main.value().float(), site.arrangement().to_stored
        both = stored(weight), stored(coded[site.main.key].dequantize() - weight)
        return torch.stack(both).view(2, -1, *both[0].shape[-2:])

    def receive(site: Site, index: int, get_rows: Callable[[], Tensor]) -> None:
        rows, both = get_rows().float(), matrices(site)[:, index]
        if rows.shape[1] == both.shape[-1]:
            squares[site] += (both @ rows.T).square().sum((1, 2))

    watched = [Watched(s.main.value(), s.arrangement(), partial(receive, s)) for s in sites]
    with evaluating(original.model):
        with Watching(watched):
            forward(original.model, inputs)
        return {
            site.main.name: (_ratio(matrices(site).square().sum((1, 2, 3))), _ratio(squares[site]))
            for site in sites
        }


def draw_layer_errors(errors: Mapping[str, tuple[float, float]], path: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(12, 6), layout="constrained")
    axes = figure.add_subplot(ylabel="relative error, %", xlabel="layer")
    for index, (label, style) in enumerate((("weight", "."), ("output", "x"))):
        axes.plot([100 * pair[index] for pair in errors.values()], style, label=label)
    step = max(1, math.ceil(len(errors) / _MOST_LABELS))
    names = list(errors)[::step]
    axes.set_xticks(range(0, len(errors), step), names, rotation=90, size=7, parse_math=False)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def _ratio(squares: Tensor) -> float:
    return float((squares[1] / squares[0]).sqrt())
