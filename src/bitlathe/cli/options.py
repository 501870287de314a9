"""Arguments that several commands share."""

from typing import Annotated

import torch
import typer

MOST_THREADS = 1024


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
