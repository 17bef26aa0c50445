"""User-facing errors, and formatting for their messages."""

from collections.abc import Sequence


class LatentwatchError(Exception):
    """An error that the user can fix. The message names the cause and the remedy.

    Example:
        try:
            model = Model.load("pumps.onnx")
        except LatentwatchError as error:
            print(error)
    """


class TooLargeError(LatentwatchError):
    """Input past a stated limit."""


def listing(names: Sequence[str], limit: int = 5) -> str:
    """Quote the first few names and count the rest."""
    shown = ", ".join(map(repr, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
