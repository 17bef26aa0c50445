"""The rule for numbers and status words. A value that is no number is a missing reading."""

import math
import re

from latentwatch.batch import UNCHANGED

# What loggers write for no reading. Any other text is missing too, but may also be a header.
STATUS_WORDS = {"", "nan", "nat", "null", "none", "na", "n/a", "#n/a", "bad", "?", "-", "--", "---"}
UNCHANGED_WORD = "unchanged"  # in place of a reading: the last one still holds

_MAX_LENGTH = 5000  # more than any integer of JSON. Matching a longer text would hold the GIL.
_WORDS = {"true": 1.0, "false": 0.0, UNCHANGED_WORD: UNCHANGED}
_GROUP_MARKS = "' \xa0\u202f"
_WITH_MARK = {
    decimal: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}([{group}{_GROUP_MARKS}]\d{{3}})+|(?=\{decimal}\d))"
        rf"(\{decimal}\d*)?(e[+-]?\d+)?"
    ).fullmatch
    for decimal, group in (".,", ",.")
}
_TO_PLAIN = {
    decimal: str.maketrans(decimal, ".", group + _GROUP_MARKS) for decimal, group in (".,", ",.")
}


def read_number(value: object) -> float:
    """A decoded JSON value as a reading: NaN unless it is, or spells, a number or a boolean."""
    if type(value) is float:
        return value
    # An integer goes by way of text, so that one too large for a float becomes infinity.
    number = parse_number(str(value)) if isinstance(value, str | int) else None
    return math.nan if number is None else number


def parse_number(text: str, decimal_mark: str | None = None) -> float | None:
    """The number that a text spells, or None.

    `21,5`, `1,234.5` and `1 234,5` each have one meaning. `1,234` has two, so it is read only if
    the table that it comes from has shown its `decimal_mark`.
    """
    if len(text) > _MAX_LENGTH:
        return None
    text = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    if decimal_mark and _WITH_MARK[decimal_mark](text):
        return float(text.translate(_TO_PLAIN[decimal_mark]))
    try:
        return None if "_" in text else float(text)
    except ValueError:
        found = {float(text.translate(_TO_PLAIN[mark])) for mark in ".," if _WITH_MARK[mark](text)}
        return found.pop() if len(found) == 1 else _WORDS.get(text)


def proven_mark(text: str) -> str | None:
    """The decimal mark of a number that can be read with only one of the two."""
    if len(text) > _MAX_LENGTH:
        return None
    fitting = [mark for mark in ".," if _WITH_MARK[mark](text.lstrip("\N{MINUS SIGN}").lower())]
    return fitting[0] if len(fitting) == 1 else None
