"""Topic patterns such as `plant/{asset}/{sensor}`, and the subscriptions that they need."""

import re
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

from latentwatch.errors import LatentwatchError

_PLACEHOLDER = re.compile(r"\{(asset|sensor)\}")


class Match(NamedTuple):
    asset: str | None
    sensor: str | None
    rest: str  # what `#` stood for, or else the last level


class Pattern:
    """A placeholder stands for a level or a part of one. If it is repeated, the parts are joined.

    With `is_open`, a `{sensor}` at the end stands for all the levels that are left.
    """

    def __init__(self, text: str, is_open: bool = False) -> None:
        levels, expressions, filters = text.split("/"), [], []
        self._roles: list[str] = _PLACEHOLDER.findall(text)
        for place, level in enumerate(levels, 1):
            literals = _PLACEHOLDER.split(level)[::2]
            if level == "#" and place == len(levels):
                break
            if not text or (level != "+" and re.search(r"[{}+#\0]", "".join(literals))):
                raise LatentwatchError(
                    f"cannot read the pattern {text!r}; it may hold {{asset}}, {{sensor}}, + for "
                    "a whole level, and # at its end, as in plant/+/{asset}/{sensor}"
                )
            expression = "[^/]*" if level == "+" else "([^/]+)".join(map(re.escape, literals))
            is_rest = is_open and place == len(levels) and level == "{sensor}"
            expressions.append("(.+)" if is_rest else expression)
            filters.append("+" if len(literals) > 1 else level)
        rest = ""
        if levels[-1] == "#":
            filters.append("#")
            rest = "(?:/(?P<rest>.*))?" if expressions else "(?P<rest>.*)"
        self.filter = "/".join(filters)
        self._match = re.compile("/".join(expressions) + rest, re.DOTALL).fullmatch

    def match(self, topic: str) -> Match | None:
        if not (found := self._match(topic)):
            return None
        parts = list(zip(self._roles, found.groups(), strict=False))
        asset, sensor = (
            "/".join(part for role, part in parts if role == wanted) or None
            for wanted in ("asset", "sensor")
        )
        return Match(asset, sensor, found.groupdict().get("rest") or topic.rpartition("/")[2])


def first_match(patterns: Sequence[Pattern], topic: str) -> Match | None:
    return next(filter(None, (pattern.match(topic) for pattern in patterns)), None)


def subscriptions(filters: Iterable[str]) -> list[str]:
    """Filters that cover these and do not overlap, since a broker may send a copy for each."""
    distinct = set(filters)
    for first, second in combinations(sorted(distinct), 2):
        if cover := _cover(first.split("/"), second.split("/")):
            return subscriptions(distinct - {first, second} | {"/".join(cover)})
    return sorted(distinct)


def _cover(first: list[str], second: list[str]) -> list[str] | None:
    """The narrowest filter that covers two, if a topic can match both."""
    if first[:1] == ["#"] or second[:1] == ["#"]:
        return ["#"]
    if not (first and second):
        return None if first or second else []
    if first[0] != second[0] and "+" not in (first[0], second[0]):
        return None
    rest = _cover(first[1:], second[1:])
    return None if rest is None else [first[0] if first[0] == second[0] else "+", *rest]
