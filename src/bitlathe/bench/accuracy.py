"""How far an output is from the float model's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_POSITIONS_AT_ONCE = 32  # bounds the temporaries, which are as wide as the vocabulary
_LARGEST_EXPONENT = 709.0  # of math.exp


def closeness(reference: Tensor, output: Tensor) -> dict[str, float]:
    """The cosine between two outputs, and the length of their difference over the reference's."""
    reference, output = reference.double().flatten(), output.double().flatten()
    if torch.equal(reference, output):  # two outputs of zeros have no angle
        return {"cosine": 1.0, "error": 0.0}
    return {
        "cosine": float(reference @ output / (reference.norm() * output.norm())),
        "error": float((output - reference).norm() / reference.norm()),
    }


@dataclass
class Agreement:
    """Running totals over next-token predictions, beside a reference model's."""

    predictions: int = 0
    divergence: float = 0.0
    surprise: float = 0.0
    same_favourite: int = 0

    def add(self, reference: Tensor, logits: Tensor, targets: Tensor) -> None:
        """Count logits of shape `[positions, vocabulary]`, and the tokens that really followed."""
        chunks = (tensor.split(_POSITIONS_AT_ONCE) for tensor in (reference, logits, targets))
        for expected, found, followed in zip(*chunks, strict=True):
            log_p, log_q = expected.float().log_softmax(-1), found.float().log_softmax(-1)
            p = log_p.exp()
            self.divergence += float((p * (log_p - log_q)).masked_fill_(p == 0, 0).sum())
            self.surprise -= float(log_q.gather(1, followed[:, None]).sum())
            self.same_favourite += int((expected.argmax(-1) == found.argmax(-1)).sum())
        self.predictions += len(targets)

    def figures(self) -> dict[str, float]:
        """Mean KL(reference || model) in nats, perplexity, and the share of equal top tokens."""
        return {
            "kl": self.divergence / self.predictions,
            "perplexity": math.exp(min(self.surprise / self.predictions, _LARGEST_EXPONENT)),
            "top1": self.same_favourite / self.predictions,
        }
