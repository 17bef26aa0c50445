"""The rule for names: a key matches one of the model's whatever its case and spacing."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import chain

from latentwatch.columns import Columns


def fold(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def spellings(columns: Columns, keys: Iterable[str]) -> dict[str, list[str]]:
    """For each name that the model reads, the keys that spell it. The exact spelling comes first.

    Where the model has two names that fold alike, such as `T` and `t`, only exact keys match them.
    """
    special = filter(None, (columns.asset_column, columns.time_column, columns.clock_column))
    own = dict.fromkeys((*columns.sensors, *special, *columns.tag_columns))
    folded = {name: fold(name) for name in chain(own, columns.meta)}
    uses, present = Counter(folded[name] for name in own), set(keys)
    inexact: dict[str, list[str]] = {}
    for key in sorted(present.difference(own)):
        inexact.setdefault(fold(key), []).append(key)
    found = {}
    for name, plain in folded.items():
        others = inexact.get(plain, ()) if uses[plain] < 2 else ()
        found[name] = [name] * (name in present) + [key for key in others if key != name]
    return found
