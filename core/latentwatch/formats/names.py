"""The rule for names: a key matches one of the model's whatever its case and spacing."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import chain

from latentwatch.columns import Columns

MAX_FOLDED_LENGTH = 1000  # Unicode normalization takes quadratic time, and holds the GIL


def fold(name: str) -> str:
    if len(name) > MAX_FOLDED_LENGTH:
        return name
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def spellings(columns: Columns, keys: Iterable[str]) -> dict[str, list[str]]:
    """For each name that the model reads, the keys that spell it. The exact spelling comes first.

    Where the model has two names that fold alike, such as `T` and `t`, only exact keys match them.
    """
    special = filter(None, (columns.asset_column, columns.time_column, columns.clock_column))
    own = dict.fromkeys((*columns.sensors, *special, *columns.tag_columns))
    folded = {name: fold(name) for name in chain(own, columns.meta)}
    uses, present = Counter(folded[name] for name in own), set(keys)
    wanted = set(folded.values())
    inexact: dict[str, list[str]] = {}
    for key in sorted(x for x in present.difference(own) if fold(x) in wanted):
        inexact.setdefault(fold(key), []).append(key)
    found = {}
    for name, plain in folded.items():
        others = inexact.get(plain, ()) if uses[plain] < 2 else ()
        found[name] = [name] * (name in present) + [key for key in others if key != name]
    return found
