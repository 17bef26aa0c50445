"""The command line's entry point."""

import ctypes
import platform
import sys

import typer

from latentwatch.errors import LatentwatchError
from latentwatch_cli import demo, inspection, models, remote, score, serve, tables, train

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h

app = typer.Typer(
    help="Real-time anomaly scoring for sensor data. Start with `latentwatch demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, tokens among them
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    train.train,
    score.score,
    inspection.inspect,
    tables.sessions,
    tables.simulate,
    serve.serve,
    remote.send,
    remote.tail,
    remote.threshold,
    remote.rules,
    remote.status,
    remote.dead_letters,
    remote.groups,
    models.model,
    models.retrain,
):
    # So that a negative threshold is read as a number, and refused for the right reason.
    app.command(context_settings={"ignore_unknown_options": command is remote.threshold})(command)


def main() -> None:
    _keep_freed_memory()
    try:
        app()
    except LatentwatchError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def _keep_freed_memory() -> None:
    """Make glibc keep freed memory, which avoids page faults on every batch."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 24 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 48 * 2**20)
