"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import torch
import typer

MOST_THREADS = 1024
MOST_TOKENS = 10_000_000


def _use_threads(count: int | None) -> None:
    if count is not None:
        torch.set_num_threads(count)


Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Threads = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=MOST_THREADS,
        metavar="N",
        callback=_use_threads,
        help="How many threads to use; PyTorch chooses by default.",
    ),
]
Compile = Annotated[
    bool, typer.Option("--compile/--no-compile", help="Trace the model first, then run faster.")
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face hub name or a folder.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with a model.")
]
Text = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="UTF-8 text to compare on, in place of the built-in text."),
]
DataPath = Annotated[
    Path | None,
    typer.Option(
        "--data",
        metavar="PATH",
        help="Compare on this folder or file of pictures, sound or text.",
    ),
]
Tokens = Annotated[
    int,
    typer.Option(min=2, max=MOST_TOKENS, metavar="N", help="Compare on at most this many tokens."),
]
