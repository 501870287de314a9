"""The options that make up a `Request`: the basic ones, and those that refine it."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Option

from bitlathe.bench.calibration import CALIBRATION_TOKENS
from bitlathe.bench.data import DEFAULT_FILES, read_data
from bitlathe.cli.groups import Group
from bitlathe.cli.options import MOST_TOKENS
from bitlathe.cli.request import Request
from bitlathe.formats.names import dtype_name, look_up
from bitlathe.formats.routes import ROUTES
from bitlathe.formats.scheme import Scheme
from bitlathe.models.recipe import Recipe
from bitlathe.models.widths import Goal

_DTYPES = {dtype_name(dtype): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16)}


# The first four are None when not given, so that giving one for a quantized model can be refused.
def _basic(
    scheme: Annotated[
        str | None,
        Option(
            "--scheme",
            "-s",
            metavar="NAME",
            help="The weights' format: int8 (the default), int4, int5, nf4, fp8, ...",
        ),
    ] = None,
    matmul: Annotated[
        str | None,
        Option(
            metavar="ROUTE",
            help=f"How activations are rounded: auto (the default), {', '.join(ROUTES)}.",
        ),
    ] = None,
    group_size: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="Weights that share a scale: auto (the default), row, tensor or a number.",
        ),
    ] = None,
    layer: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN=SCHEME",
            help="Another format, or 'float', for the layers whose names match. Repeatable.",
        ),
    ] = None,
    dtype: Annotated[
        str,
        Option(metavar="TYPE", help=f"The type to load a float model in: {', '.join(_DTYPES)}."),
    ] = "float32",
) -> Request:
    route = "auto" if matmul is None else matmul
    size: Any = "auto" if group_size is None else group_size
    usual = Scheme(
        "int8" if scheme is None else scheme,
        matmul=route,
        group_size=int(size) if size.isdecimal() else size,
    )
    return Request(
        Recipe(usual, _parse_layers(layer or [], route)),
        look_up("dtype", dtype, _DTYPES),
        explicit=any((scheme, matmul, group_size, layer)),
    )


Basic = Annotated[Request, Group(_basic)]


def _refined(
    basic: Basic,
    calibration: Annotated[
        Path | None,
        Option(metavar="PATH", help="Calibrate on this folder or file of text, pictures or sound."),
    ] = None,
    self_calibrate: Annotated[
        bool, Option("--self-calibrate", help="Calibrate a language model on text that it writes.")
    ] = False,
    calibration_tokens: Annotated[
        int, Option(min=2, max=MOST_TOKENS, metavar="N", help="Calibrate on this many tokens.")
    ] = CALIBRATION_TOKENS,
    files: Annotated[
        int, Option(min=1, metavar="N", help="Read at most this many of a folder's files.")
    ] = DEFAULT_FILES,
    budget: Annotated[
        str | None,
        Option(metavar="SIZE", help="Choose each layer's bits to fit a size, such as 80MB."),
    ] = None,
    max_error: Annotated[
        float | None,
        Option(metavar="FRACTION", help="Choose each layer's bits for this error, such as 0.05."),
    ] = None,
    svd_rank: Annotated[
        int, Option(metavar="N", help="Keep the N strongest directions of each weight in float.")
    ] = 0,
    hadamard: Annotated[
        bool | None,
        Option(
            "--hadamard/--no-hadamard",
            help="Rotate the inputs to spread outliers. Plain int8 chooses for each layer.",
        ),
    ] = None,
    codebook: Annotated[bool, Option("--codebook", help="Learn each weight's levels.")] = False,
    static: Annotated[
        bool, Option("--static", help="Fix the activations' scales by calibration.")
    ] = False,
) -> Request:
    if calibration and self_calibrate:
        raise ValueError("give --calibration or --self-calibrate, not both")
    if static and not (calibration or self_calibrate):
        raise ValueError("--static needs --calibration PATH or --self-calibrate")
    scheme = replace(
        basic.recipe.scheme,
        svd_rank=svd_rank,
        hadamard="auto" if hadamard is None else hadamard,
        codebook=codebook,
        static=static,
    )
    refined = replace(
        basic,
        recipe=replace(basic.recipe, scheme=scheme),
        goal=Goal.of(budget, max_error),
        calibration=read_data(calibration, calibration_tokens, files) if calibration else None,
        self_calibrate=self_calibrate,
        calibration_tokens=calibration_tokens,
    )
    return replace(refined, explicit=basic.explicit or refined != basic, most_files=files)


Refined = Annotated[Request, Group(_refined)]


def _parse_layers(rules: list[str], route: str) -> dict[str, Scheme | None]:
    layers: dict[str, Scheme | None] = {}
    for rule in rules:
        pattern, _, name = (part.strip() for part in rule.rpartition("="))
        if not pattern or not name:
            raise ValueError(
                f"--layer takes PATTERN=SCHEME, such as '*.down_proj=int8', not {rule!r}"
            )
        if pattern in layers:
            raise ValueError(f"--layer names {pattern!r} twice")
        layers[pattern] = None if name.lower() in ("float", "none") else Scheme(name, matmul=route)
    return layers
