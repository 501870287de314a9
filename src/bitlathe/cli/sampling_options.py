"""The options of `generate` and `chat` that say how tokens are chosen."""

import warnings
from typing import Annotated

from typer import Option

from bitlathe.cli.groups import Group
from bitlathe.serving.settings import Settings

MaxNewTokens = Annotated[
    int, Option("--max-new-tokens", "-n", min=1, metavar="N", help="Stop after N tokens.")
]


def _sampling(
    temperature: Annotated[
        float, Option(min=0, metavar="T", help="0 always takes the likeliest token.")
    ] = 0.0,
    top_k: Annotated[
        int | None, Option(min=0, metavar="N", help="Draw from the N likeliest tokens; 0 is all.")
    ] = None,
    top_p: Annotated[
        float | None,
        Option(min=0, max=1, metavar="P", help="Draw from the likeliest tokens that add up to P."),
    ] = None,
    min_p: Annotated[
        float | None,
        Option(min=0, max=1, metavar="P", help="Drop tokens under P times the likeliest's chance."),
    ] = None,
    repetition_penalty: Annotated[
        float | None,
        Option(min=0.01, max=100, metavar="X", help="Above 1, tokens are repeated less."),
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
) -> Settings:
    if not temperature and (top_k, top_p, min_p) != (None, None, None):
        warnings.warn("--top-k, --top-p and --min-p do nothing without --temperature", stacklevel=1)
    return Settings(temperature, top_k, top_p, min_p, repetition_penalty, seed)


Sampling = Annotated[Settings, Group(_sampling)]
