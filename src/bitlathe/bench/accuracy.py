"""How far an output is from the float model's."""

import torch
from torch import Tensor


def closeness(reference: Tensor, output: Tensor) -> dict[str, float]:
    """The cosine between two outputs, and the length of their difference over the reference's."""
    reference, output = reference.double().flatten(), output.double().flatten()
    if torch.equal(reference, output):  # two outputs of zeros have no angle
        return {"cosine": 1.0, "error": 0.0}
    return {
        "cosine": float(reference @ output / (reference.norm() * output.norm())),
        "error": float((output - reference).norm() / reference.norm()),
    }
