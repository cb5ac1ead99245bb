"""The entry point. Exit status: 0 done, 1 a cell failed, 2 wrong usage or input."""

import logging
import sys

import typer

from bench.cli import browse, difficulty, export, run
from bench.errors import InputError

app = typer.Typer(
    help="How much of a partly secured LLM can its customer copy?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("run")(run.run)
app.command("eval")(run.evaluate)
app.command("export")(export.export)
app.command("difficulty")(difficulty.difficulty)
app.command("list")(browse.list_plugins)
app.command("show")(browse.show)
app.command("data")(browse.data)


class _Notices(logging.Handler):
    """Looks standard error up each time, since progress bars redirect it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    log = logging.getLogger("bench")
    log.handlers, log.propagate = [_Notices()], False
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="bench")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
