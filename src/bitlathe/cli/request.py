"""How the user asked for a model to be quantized, and carrying that out."""

from dataclasses import dataclass, field
from typing import Any

import torch

import bitlathe as bl
from bitlathe.bench.calibration import CALIBRATION_TOKENS, text_batches, written_batches
from bitlathe.bench.samples import Inputs
from bitlathe.bench.text import Document
from bitlathe.cli import output
from bitlathe.integrations import pretrained
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.integrations.source import Source
from bitlathe.models.recipe import Recipe
from bitlathe.models.widths import Goal


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    dtype: torch.dtype
    explicit: bool  # whether any option said how to quantize
    goal: Goal = field(default_factory=Goal)
    documents: list[Document] | None = None
    self_calibrate: bool = False
    calibration_tokens: int = CALIBRATION_TOKENS

    @property
    def calibrates(self) -> bool:
        return self.self_calibrate or self.documents is not None

    @property
    def needs_whole_model(self) -> bool:
        return self.calibrates or self.goal != Goal()

    @property
    def label(self) -> str:
        return self.recipe.scheme.weights if self.goal == Goal() else "mixed widths"

    def load(self, source: Source) -> Pretrained:
        with output.step(f"Loading {source.name}"):
            return pretrained.load(source, self.dtype)

    def load_quantized(self, source: Source) -> Pretrained:
        """A saved model as it is, or a float one quantized now."""
        if source.is_checkpoint:
            self.require_no_options(source)
            return self.load(source)
        source.require_float()
        subject = self.load(source)
        self.apply(subject)
        return subject

    def apply(self, subject: Pretrained) -> Any:
        """Quantize the subject's model in place, and return it."""
        batches = self._batches(subject)
        tokens = sum(batch["input_ids"].numel() for batch in batches or ())
        how = f", calibrating on {tokens:,} tokens" if batches else ""
        with output.step(f"Quantizing to {self.label}{how}") as progress:
            return bl.quantize(
                subject.model,
                self.recipe.scheme,
                layers=self.recipe.layers,
                calibration=batches,
                budget=self.goal.budget,
                max_error=self.goal.max_error,
                progress=progress,
            )

    def require_no_options(self, checkpoint: Source) -> None:
        if self.explicit:
            raise ValueError(
                f"{checkpoint.name} is already quantized; "
                "leave out --scheme and the other options that say how to quantize"
            )

    def _batches(self, subject: Pretrained) -> list[Inputs] | None:
        if self.documents is not None:
            return text_batches(subject, self.documents, self.calibration_tokens)
        if self.self_calibrate:
            with output.step("Writing calibration text"):
                return written_batches(subject, self.calibration_tokens)
        return None
