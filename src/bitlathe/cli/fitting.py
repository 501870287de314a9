"""The options that say how hard to work on the codes, which `quantize` and `compare` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from bitlathe.bench.calibration import Document, read_documents, text_batches, written_batches
from bitlathe.cli import output
from bitlathe.cli.options import MOST_TOKENS
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.models.widths import Goal


def _option(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Accuracy and size", **settings)


Calibration = Annotated[
    Path | None, _option(metavar="FILE", help="Calibrate on this plain text, or .jsonl file.")
]
SelfCalibrate = Annotated[
    bool, _option("--self-calibrate", help="Calibrate a language model on text that it writes.")
]
CalibrationTokens = Annotated[
    int, _option(min=2, max=MOST_TOKENS, metavar="N", help="Calibrate on this many tokens.")
]
Budget = Annotated[
    str | None,
    _option(metavar="SIZE", help="Choose each layer's bits to fit a size, such as 80MB."),
]
MaxError = Annotated[
    float | None,
    _option(metavar="FRACTION", help="Choose each layer's bits for this error, such as 0.05."),
]
SvdRank = Annotated[int, _option(metavar="N", help="Keep N directions of each weight in float.")]
Hadamard = Annotated[bool, _option("--hadamard", help="Rotate the inputs to spread outliers.")]
Codebook = Annotated[bool, _option("--codebook", help="Learn each weight's levels.")]
Static = Annotated[bool, _option("--static", help="Fix the activations' scales by calibration.")]


@dataclass(frozen=True)
class Fitting:
    """Calibration and the choice of widths, which need the whole float model in memory."""

    documents: list[Document] | None = None
    writes_own: bool = False
    tokens: int = 0
    goal: Goal = Goal()  # noqa: RUF009 (it is frozen)

    @classmethod
    def parse(
        cls,
        file: Path | None,
        writes_own: bool,
        tokens: int,
        budget: str | None,
        max_error: float | None,
    ) -> "Fitting":
        if file and writes_own:
            raise ValueError("give --calibration or --self-calibrate, not both")
        documents = read_documents(file, tokens) if file else None
        return cls(documents, writes_own, tokens, Goal.of(budget, max_error))

    @property
    def calibrates(self) -> bool:
        return self.writes_own or self.documents is not None

    @property
    def chooses_widths(self) -> bool:
        return self.goal != Goal()

    @property
    def needs_the_model(self) -> bool:
        return self.calibrates or self.chooses_widths

    def keywords(self, subject: Pretrained) -> dict[str, Any]:
        """For `bitlathe.quantize`."""
        batches = self.documents and text_batches(subject, self.documents, self.tokens)
        if self.writes_own:
            with output.step("Writing calibration text"):
                batches = written_batches(subject, self.tokens)
        return {
            "calibration": batches,
            "budget": self.goal.budget,
            "max_error": self.goal.max_error,
        }
