"""The command line's entry point."""

import sys

import typer

from latentwatch.errors import LatentwatchError
from latentwatch_cli.allocator import keep_freed_memory
from latentwatch_cli.commands import (
    connect,
    demo,
    inspection,
    models,
    remote,
    score,
    serve,
    tables,
    train,
)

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
    connect.connect,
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
    keep_freed_memory()
    try:
        app()
    except LatentwatchError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
