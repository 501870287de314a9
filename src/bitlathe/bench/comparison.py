"""A float model beside its quantized form: size, speed and loss of accuracy."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.bench import advice, language
from bitlathe.bench.accuracy import Score, scores
from bitlathe.bench.answers import run
from bitlathe.bench.blame import find_blame
from bitlathe.bench.formatting import figure
from bitlathe.bench.samples import PROMPT_TOKENS
from bitlathe.bench.timing import median_seconds
from bitlathe.compat.torch import tree_leaves
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.models.batches import Batch, Batches, arguments_of, as_batches, in_eval_mode
from bitlathe.models.libraries import library_of
from bitlathe.models.report import report

_SECONDS = 1.0  # for each timing; a slow model takes longer, for the fewest rounds


class Comparison(dict[str, Any]):
    """What `bitlathe compare --json` prints. Print it for the table.

    `"float"` and `"quantized"` hold each model's figures, and `"sample"` says what they ran on.
    If the loss is large, `"warning"` says what would help and `"blamed"` lists the layers.
    """

    @property
    def kl(self) -> float | None:
        """The mean KL divergence from the float model, in nats. None without logits."""
        return self._figure("kl")

    @property
    def top1(self) -> float | None:
        """The share of predictions on which the models agree. None without logits."""
        return self._figure("top1")

    @property
    def error(self) -> float | None:
        """The relative error of the output. None for a causal language model."""
        return self._figure("error")

    def _figure(self, name: str) -> float | None:
        figures: dict[str, float] = self["quantized"]
        return figures.get(name)

    def __str__(self) -> str:
        return table(self)

    __repr__ = __str__


def compare(
    original: Any, quantized: Any, batches: Batches, *, logits: bool | None = None
) -> Comparison:
    """Run a float model and its quantized form on the same batches. Neither is changed.

    Args:
        original: The float model. `quantize` works in place, so give that a copy.
        quantized: Its quantized form, compiled or not.
        batches: As `quantize` takes them for `calibration`.
        logits: Whether the output holds logits, which are judged by KL and top-1 agreement rather
            than by their error. By default the names of the output and the last layer decide.
    """
    original, quantized = _module_of(original), _module_of(quantized)
    if original is quantized:
        raise ValueError(
            "these are one and the same model; quantize works in place, so keep the original: "
            "quantized = bitlathe.quantize(copy.deepcopy(original))"
        )
    found = as_batches(batches, original, "comparison")
    return measure(Pretrained(original), quantized, found, logits=logits)


def measure(
    original: Pretrained,
    quantized: Any,
    batches: Sequence[Batch],
    origin: str | None = None,
    spelling: advice.Spelling = advice.PYTHON,
    logits: bool | None = None,
) -> Comparison:
    """`origin` says where the batches came from."""
    models = {"float": original.model, "quantized": quantized}
    _require_same_shapes(original.model, quantized)
    with torch.no_grad(), in_eval_mode(original.model), in_eval_mode(quantized):
        scored = scores(models, batches, logits)
        accuracy = {side: _accuracy(score) for side, score in scored.items()}
        speed = _speeds(original, models, batches[0])
        comparison = Comparison(sample=_describe(batches, scored["float"], origin))
        for side, model in models.items():
            rates = {name: values[side] for name, values in speed.items()}
            comparison[side] = {"bytes": report(model).nbytes, **rates, **accuracy[side]}
        comparison.update(warning=None, blamed=[])
        if advice.is_large(comparison["quantized"]):
            losses = scored["quantized"].losses
            worst = _shortened(original, batches[losses.index(max(losses))])
            blame = find_blame(original.model, quantized, worst, logits)
            comparison["warning"] = advice.warning(blame, spelling)
            comparison["blamed"] = list(blame.remedies) if blame else []
    return comparison


def _module_of(given: Any) -> nn.Module:
    """A transformers pipeline stands for its model."""
    model = given if isinstance(given, nn.Module) else getattr(given, "model", None)
    if not isinstance(model, nn.Module):
        raise TypeError(f"a model must be a torch.nn.Module, not {type(given).__name__}")
    return model


def _require_same_shapes(original: Any, quantized: Any) -> None:
    ours, theirs = (
        {name: list(weight.shape) for name, weight in model.named_parameters()}
        for model in (original, quantized)
    )
    for name in sorted(ours.keys() & theirs.keys()):
        if ours[name] != theirs[name]:
            raise ValueError(
                f"these are different models: {name} is {ours[name]} and {theirs[name]}"
            )
    kinds = type(original).__name__, type(quantized).__name__
    if kinds[0] != kinds[1] and library_of(original) and library_of(quantized):
        raise ValueError(f"these are different models: a {kinds[0]} and a {kinds[1]}")


def _accuracy(score: Score) -> dict[str, float]:
    """Scripts may read `cosine` and the `error` of logits, though no table shows them."""
    if not score.distance.count:
        return score.figures()
    return {"error": score.distance.error(), "cosine": score.distance.cosine(), **score.figures()}


def _speeds(
    original: Pretrained, models: Mapping[str, Any], batch: Batch
) -> dict[str, dict[str, float]]:
    """Each figure of speed, for each model."""
    if not original.is_causal:
        passes = {side: partial(_finished_pass, model, batch) for side, model in models.items()}
        times = median_seconds(passes, _SECONDS)
        return {"forward_ms": {side: seconds * 1e3 for side, seconds in times.items()}}
    prompt = language.prompt(original).to(original.model.device)
    return {
        "decode_tokens_per_second": language.decode_rates(models, prompt, _SECONDS),
        "prefill_tokens_per_second": language.prefill_rates(models, prompt, _SECONDS),
    }


def _finished_pass(model: Any, batch: Batch) -> None:
    if (output := run(model, batch)[1]).is_cuda:
        torch.cuda.synchronize(output.device)


def _shortened(original: Pretrained, batch: Batch) -> Batch:
    """Finding the layers to blame takes dozens of passes, for which a short text will do."""
    if original.is_causal and isinstance(batch, Mapping) and list(batch) == ["input_ids"]:
        return {"input_ids": batch["input_ids"][:, :PROMPT_TOKENS]}
    return batch


def _describe(batches: Sequence[Batch], score: Score, origin: str | None) -> str:
    if score.agreement.surprise is not None:
        return f"{score.agreement.predictions} tokens of {origin or 'the given batches'}"
    args, kwargs = arguments_of(batches[0])
    named = [*(("", leaf) for leaf in tree_leaves(args)), *kwargs.items()]
    shapes = (f"{name} {'x'.join(map(str, x.shape))}" for name, x in named if isinstance(x, Tensor))
    count = "1 batch:" if len(batches) == 1 else f"{len(batches)} batches like"
    return f"{f'{origin}, in ' if origin else ''}{count} {', '.join(map(str.strip, shapes))}"


def _faster(before: float, after: float) -> str:
    return f"{after / before:.2f}x speed"


def _unsaid(before: float, after: float) -> str:
    return ""


# Each figure's label, and how to word its change.
_ROWS: dict[str, tuple[str, Callable[[float, float], str]]] = {
    "bytes": ("size", lambda before, after: f"{after / max(before, 1):.2f}x size"),
    "decode_tokens_per_second": ("decode, tokens/s", _faster),
    "prefill_tokens_per_second": ("prefill, tokens/s", _faster),
    "forward_ms": ("forward pass, ms", lambda before, after: _faster(after, before)),
    "perplexity": ("perplexity", lambda before, after: f"{after / before - 1:+.1%}"),
    "kl": ("KL from float", _unsaid),
    "top1": ("top-1 agreement", _unsaid),
    "error": ("output error", _unsaid),
}


def table(comparison: Comparison, before: str = "float", after: str = "quantized") -> str:
    """`before` and `after` head the two models' columns."""
    rows = [("", before, after, "change")]
    for name, (label, change) in _ROWS.items():
        if name in comparison["float"] and not (name == "error" and comparison.kl is not None):
            old, new = comparison["float"][name], comparison["quantized"][name]
            rows.append((label, figure(name, old), figure(name, new), change(old, new)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map("{:{}{}}".format, row, "<>>>", widths)).rstrip() for row in rows]
    lines.insert(1, "-" * len(lines[0]))
    if comparison["sample"]:
        lines.append(f"Measured on {comparison['sample']}.")
    if comparison["warning"]:
        lines.append(f"Warning: {comparison['warning']}")
    return "\n".join(lines)


def of_sizes(float_bytes: int, quantized_bytes: int) -> Comparison:
    """For models that were not run."""
    sides = {"float": {"bytes": float_bytes}, "quantized": {"bytes": quantized_bytes}}
    return Comparison(sample=None, **sides, warning=None, blamed=[])
