"""How far a model's answers are from the float model's."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from bitlathe.bench.answers import Answer, answer
from bitlathe.models.batches import Batch

_POSITIONS_AT_ONCE = 32  # bounds the temporaries, which are as wide as the vocabulary
_LARGEST_EXPONENT = 709.0  # of math.exp


def closeness(reference: Tensor, output: Tensor) -> dict[str, float]:
    """The length of the difference between two outputs over the reference's, and their cosine."""
    distance = Distance()
    distance.add(reference, output)
    return {"error": distance.error(), "cosine": distance.cosine()}


@dataclass
class Distance:
    """Running sums of squares over outputs, beside a reference model's."""

    count: int = 0
    of_reference: float = 0.0
    of_output: float = 0.0
    of_difference: float = 0.0

    def add(self, reference: Tensor, output: Tensor) -> None:
        reference, output = reference.double().flatten(), output.double().flatten()
        self.count += len(reference)
        self.of_reference += float(reference @ reference)
        self.of_output += float(output @ output)
        self.of_difference += float((output - reference).square_().sum())

    def error(self) -> float:
        if self.of_reference == 0:
            return math.inf if self.of_difference else 0.0
        return math.sqrt(self.of_difference / self.of_reference)

    def cosine(self) -> float:
        """By the law of cosines. A single number has no direction, and gives NaN."""
        if self.count < 2 or self.of_reference * self.of_output == 0:
            return math.nan if self.count < 2 or self.of_difference else 1.0
        product = (self.of_reference + self.of_output - self.of_difference) / 2
        return product / math.sqrt(self.of_reference * self.of_output)


@dataclass
class Agreement:
    """Running totals over predictions, beside a reference model's."""

    predictions: int = 0
    divergence: float = 0.0
    surprise: float | None = None
    same_favourite: int = 0

    def add(self, reference: Tensor, logits: Tensor, targets: Tensor | None = None) -> None:
        """Count logits of shape `[positions, classes]`, and any tokens that really followed."""
        for start in range(0, len(logits), _POSITIONS_AT_ONCE):
            some = slice(start, start + _POSITIONS_AT_ONCE)
            expected, found = reference[some], logits[some]
            log_p, log_q = expected.float().log_softmax(-1), found.float().log_softmax(-1)
            p = log_p.exp()
            self.divergence += float((p * (log_p - log_q)).masked_fill_(p == 0, 0).sum())
            self.same_favourite += int((expected.argmax(-1) == found.argmax(-1)).sum())
            if targets is not None:
                likelihood = float(log_q.gather(1, targets[some, None]).sum())
                self.surprise = (self.surprise or 0.0) - likelihood
        self.predictions += len(logits)

    def figures(self) -> dict[str, float]:
        """Mean KL(reference || model) in nats, the share of equal top classes, and perplexity."""
        count = self.predictions
        # Rounding can leave a sum over nearly equal distributions just under zero.
        figures = {"kl": max(self.divergence, 0.0) / count, "top1": self.same_favourite / count}
        if self.surprise is not None:
            figures["perplexity"] = math.exp(min(self.surprise / count, _LARGEST_EXPONENT))
        return figures


@dataclass
class Score:
    """A model's answers beside the reference's: KL and top-1 for logits, and else the error."""

    agreement: Agreement = field(default_factory=Agreement)
    distance: Distance = field(default_factory=Distance)
    losses: list[float] = field(default_factory=list)  # each batch's summed KL or squared error

    def add(self, expected: Answer, found: Answer) -> None:
        if expected.values.shape != found.values.shape:
            shapes = " and ".join(str(list(each.values.shape)) for each in (expected, found))
            raise ValueError(f"these are different models: their outputs are {shapes}")
        reference, values = expected.values, found.values.to(expected.values.device)
        before = self._summed_loss()
        if expected.are_logits:
            self.agreement.add(reference, values, expected.next_tokens)
        if expected.next_tokens is None:
            self.distance.add(reference, values)
        loss = self._summed_loss() - before
        self.losses.append(math.inf if math.isnan(loss) else loss)

    def figures(self) -> dict[str, float]:
        if self.agreement.predictions:
            return self.agreement.figures()
        if not self.distance.count:
            raise ValueError("the sample is too short: a prediction needs at least two tokens")
        return {"error": self.distance.error()}

    def _summed_loss(self) -> float:
        has_logits = self.agreement.predictions > 0
        return self.agreement.divergence if has_logits else self.distance.of_difference


def scores(
    models: Mapping[str, Any], batches: Iterable[Batch], logits: bool | None = None
) -> dict[str, Score]:
    """How each model's answers agree with the first model's."""
    totals = {name: Score() for name in models}
    for batch in batches:
        expected = None
        for name, model in models.items():
            found = answer(model, batch, logits)
            expected = expected or found
            totals[name].add(expected, found)
    return totals
