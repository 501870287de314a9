"""Private. The command line: each command parses, calls the library and prints."""

import typer

from bitlathe.cli.bench import bench
from bitlathe.cli.errors import reporting_errors

app = typer.Typer(
    help="Make PyTorch models smaller and faster, and keep their answers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # usage errors quote what the user typed
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (bench,):
    app.command()(reporting_errors(command))


@app.callback()
def _options() -> None:
    pass


def main() -> None:
    app(prog_name="bitlathe")
