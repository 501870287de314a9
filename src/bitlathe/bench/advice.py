"""The warning that ends a comparison whose loss is large."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from bitlathe.bench.blame import Blame

LARGE = {"kl": 0.05, "error": 0.05}


@dataclass(frozen=True)
class Spelling:
    """The options that can help, as they are written in Python or on the command line."""

    layers: Callable[[Mapping[str, str]], str]
    wider_route: str
    static: str
    calibration: str | None  # None where the model is known to be calibrated


def _layers_argument(formats: Mapping[str, str]) -> str:
    return f"layers={ {key: None if to == 'float' else to for key, to in formats.items()} }"


def _layer_flags(formats: Mapping[str, str]) -> str:
    return " ".join(f"--layer {shlex.quote(f'{key}={to}')}" for key, to in formats.items())


PYTHON: Spelling = Spelling(
    _layers_argument, "Scheme(matmul='int16')", "static=True", "calibration="
)
COMMAND_LINE = Spelling(
    _layer_flags, "--matmul int16", "--static", "--calibration with a sample of your data"
)


def is_large(figures: Mapping[str, float]) -> bool:
    """A loss that is NaN is large too."""
    name = "kl" if "kl" in figures else "error"
    return not figures[name] <= LARGE[name]


def warning(blame: Blame | None, spelling: Spelling) -> str:
    if blame is None:
        return "the loss is large, and no quantized layer explains it. Are the weights the same?"
    sentences = ["the loss is large."]
    if "" not in blame.remedies:  # which is the name of a model that is one bare layer
        names, option = ", ".join(blame.remedies), spelling.layers(blame.remedies)
        sentences += [f"Most to blame: {names}.", f"{option} would remove about {blame.share:.0%}."]
    if not blame.from_activations:
        helps = f"{spelling.calibration} or more bits" if spelling.calibration else "more bits"
        sentences.append(f"Most comes from rounding the weights: try {helps}.")
    else:
        helps = f"it without {spelling.static}" if blame.static else spelling.wider_route
        sentences.append(f"Most comes from rounding the activations: try {helps}.")
    return " ".join(sentences)
