"""The error that users are meant to read, and the phrases that such messages share."""

from collections.abc import Sequence


class LatentwatchError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class TooLargeError(LatentwatchError):
    """Input past a stated limit."""


def listing(names: Sequence[str], most: int = 5) -> str:
    """Quote the first few names and count the rest."""
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
