"""JSON decoders that are made for a model's own columns, and so stay in C."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec

from latentwatch.batch import Scalar

# Decoded a little at a time, the floats stay in the cache and reuse the same memory.
PORTION_BYTES, PORTION_VALUES = 2**17, 8192

_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f]')
_BETWEEN_RECORDS = re.compile(rb"}[ \r]*+(,|\n)\s*+{")
_MISFIT = (ValueError, RecursionError)


class _Misfit(msgspec.Struct):
    def __post_init__(self) -> None:
        raise ValueError


class Decoder:
    """A record becomes a struct of its readings, then its meta. What does not fit gives None.

    With `gaps`, a reading may be null or absent, and is then None.
    """

    def __init__(self, sensors: Sequence[str], meta_names: Sequence[str], gaps: bool) -> None:
        self._fewest_bytes = 3 * len(sensors) * gaps  # of a record that has half its readings
        reading = (float | None, None) if gaps else (float,)
        kinds = [reading] * len(sensors) + [(Scalar, None)] * len(meta_names)
        layout: list[Any] = [(f"f{place}", *kind) for place, kind in enumerate(kinds)]
        rename = {f"f{place}": key for place, key in enumerate([*sensors, *meta_names])}
        record: Any = _Misfit  # msgspec cannot give a field a name that JSON must escape
        if not any(map(_NEEDS_ESCAPE.search, rename.values())):
            record = msgspec.defstruct("Record", layout, rename=rename, gc=False)
        one = msgspec.json.Decoder(record)
        self._one, self._lines = one.decode, one.decode_lines
        self._one_or_array = msgspec.json.Decoder(list[record] | record).decode

    def one(self, body: bytes) -> Any:
        try:
            return self._one(body)
        except _MISFIT:
            return None

    def each(self, bodies: Sequence[bytes]) -> list[Any] | None:
        """Of bodies that hold one record each."""
        try:
            return list(map(self._one, bodies))
        except _MISFIT:
            return None

    def all(self, body: bytes) -> list[Any] | None:
        """Of one record, an array, or a record on each line."""
        if self._fewest_bytes and body.count(b"{") * self._fewest_bytes > len(body):
            return None  # a flood of empty objects would each get a field for every sensor
        try:
            is_lines = body[:1] == b"{" and b"\n{" in body
            records = (self._lines if is_lines else self._one_or_array)(body)
        except _MISFIT:
            return None
        return records if type(records) is list else [records]


def portions(body: bytes) -> Iterator[bytes]:
    """Cut an array into arrays, or lines into lines. A cut inside a record leaves no valid JSON."""
    opening, closing = (b"[", b"]") if body.startswith(b"[") else (b"", b"")
    whole, start = memoryview(body), len(opening)
    while cut := _BETWEEN_RECORDS.search(body, start + PORTION_BYTES):
        if (cut[1] == b",") != bool(opening):
            break
        yield b"".join((opening, whole[start : cut.start() + 1], closing))
        start = cut.end() - 1
    yield opening + body[start:]


@cache
def fields(*places: int) -> Callable[[Any], Any]:
    """Picks from a decoded record what `itemgetter` picks from its row."""
    return attrgetter(*(f"f{place}" for place in places))
