"""The command line: each command parses its arguments, calls the library and prints."""

from typing import Annotated

import typer

import bitlathe
from bitlathe.cli import bench, chat, compare, explain, generate, info, quantize, serve
from bitlathe.cli.errors import reporting_errors
from bitlathe.cli.groups import flattened

app = typer.Typer(
    help="Make PyTorch models smaller and faster, and keep their answers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # usage errors quote what the user typed
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (quantize, generate, chat, serve, compare, explain, info, bench):
    app.command(command.__name__.rpartition(".")[2])(reporting_errors(flattened(command.run)))


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"bitlathe {bitlathe.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="bitlathe")
