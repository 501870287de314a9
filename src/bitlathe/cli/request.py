"""How the user asked for a model to be quantized, and carrying that out."""

from dataclasses import dataclass, field
from typing import Any

import torch

import bitlathe as bl
from bitlathe.bench.calibration import CALIBRATION_TOKENS, written_batches
from bitlathe.bench.data import DEFAULT_FILES, Data, Pictures, Sounds
from bitlathe.bench.samples import Inputs
from bitlathe.cli import output
from bitlathe.compat.collector import collecting_rarely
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
    calibration: Data | None = None
    self_calibrate: bool = False
    calibration_tokens: int = CALIBRATION_TOKENS
    most_files: int = DEFAULT_FILES

    @property
    def calibrates(self) -> bool:
        return self.self_calibrate or self.calibration is not None

    @property
    def fits_weights_apart(self) -> bool:
        return not self.calibrates and self.goal == Goal()

    @property
    def needs_whole_model(self) -> bool:
        """Writing text would read every weight for each token, and a goal weighs them all."""
        return self.self_calibrate or self.goal != Goal()

    @property
    def label(self) -> str:
        return self.recipe.scheme.weights if self.goal == Goal() else "mixed widths"

    def load(self, source: Source) -> Pretrained:
        with output.step(f"Loading {source.name}"), collecting_rarely():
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
        how = ""
        if isinstance(self.calibration, Pictures | Sounds):
            how = f", calibrating on {self.calibration.origin}"
        elif batches:
            tokens = sum(batch["input_ids"].numel() for batch in batches)
            how = f", calibrating on {tokens:,} tokens"
        counting = "weights" if batches else ""  # without data, each takes a moment
        with output.step(f"Quantizing to {self.label}{how}", counting) as progress:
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
        if self.calibration is not None:
            return self.calibration.batches(subject)
        if self.self_calibrate:
            with output.step("Writing calibration text"):
                return written_batches(subject, self.calibration_tokens)
        return None
