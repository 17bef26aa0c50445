"""Read JSON: one record, an array, JSON Lines, or Telegraf's metrics.

A msgspec decoder is built for the keys that senders use, so that most bodies are decoded in C.
A body that does not fit it (a new key, bare NaN, a bad line) is parsed generically, and teaches
the decoder its keys.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple
from pydantic_core import from_json

from latentwatch.batch import ABSENT, Batch, Scalar
from latentwatch.columns import Columns
from latentwatch.errors import LatentwatchError, TooLargeError
from latentwatch.formats import telegraf
from latentwatch.formats.records import Decoded, Layout, Rows, layout_of, read_records
from latentwatch.limits import MAX_CELLS, MAX_CONTAINERS, MAX_RECORDS, check_table_size

# Decoded a portion at a time, the floats stay in the CPU's cache.
PORTION_BYTES, PORTION_VALUES = 2**17, 8192
MAX_IGNORED_KEYS = 1000  # that the decoder learns

_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f]')  # msgspec cannot give a field such a name
_BETWEEN_RECORDS = re.compile(rb"}[ \r]*+(,|\n)\s*+{")
_DOES_NOT_FIT = (ValueError, RecursionError)


class JsonReader:
    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self._decoder = _Decoder(layout_of(columns, (*columns.sensors, *columns.meta)))
        self._learned: tuple[str, ...] = ()

    def read(self, body: bytes) -> Decoded:
        """Raises `LatentwatchError` if the body is not JSON, or is too large."""
        decoder = self._decoder
        try:
            if len(body) <= PORTION_BYTES:
                return Rows(decoder.layout, decoder.rows(body))
            batches, count = [], 0
            for portion in _portions(body):
                rows = decoder.rows(portion)
                check_table_size(count := count + len(rows), len(self.columns.sensors))
                batches.append(decoder.layout.batch_of_rows(rows))
            return Batch.concatenate(batches)
        except _DOES_NOT_FIT:
            batch, layout = read_records(parse_records(body, self.columns), self.columns)
            self._learn(layout)
            return batch

    def read_each(self, bodies: Sequence[bytes]) -> Batch | None:
        """Read bodies of one record each. None if any does not fit; then `read` them one by one."""
        decoder = self._decoder
        step = max(1, PORTION_VALUES // len(decoder.layout.fields))
        portions = (bodies[start : start + step] for start in range(0, len(bodies), step))
        rows = (list(map(astuple, map(decoder.one, portion))) for portion in portions)
        try:
            return Batch.concatenate(list(map(decoder.layout.batch_of_rows, rows)))
        except _DOES_NOT_FIT:
            return None

    def _learn(self, layout: Layout) -> None:
        has_readings = layout.reading_keys or layout.has_single_readings
        if not has_readings or set(layout.fields) <= set(self._decoder.layout.fields):
            return
        most = len(self.columns.sensors) + MAX_IGNORED_KEYS
        keys = (*layout.fields, *self._learned)  # other senders may use the earlier keys
        self._learned = tuple(dict.fromkeys(key for key in keys if len(key) < 1000))[:most]
        self._decoder = _Decoder(layout_of(self.columns, self._learned))


class _Decoder:
    """Decodes records that have no key outside a layout. Raises `ValueError` for any others."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        kinds: dict[str, Any] = dict.fromkeys(layout.fields, (msgspec.Raw, None))  # not decoded
        kinds |= dict.fromkeys(telegraf.NESTED_KEYS & kinds.keys(), (Scalar, None))
        kinds |= dict.fromkeys(layout.meta_keys, (Scalar, None))
        kinds |= dict.fromkeys(layout.reading_keys, (float | str | bool | None, ABSENT))
        fields: list[Any] = [(f"f{place}", *kind) for place, kind in enumerate(kinds.values())]
        # A name that needs escapes gets a placeholder, so a record with that key does not fit.
        keys = {
            f"f{place}": f"\U0010ffff{place}" if _NEEDS_ESCAPE.search(key) else key
            for place, key in enumerate(kinds)
        }
        record: Any = msgspec.defstruct(
            "Record", fields, rename=keys, gc=False, forbid_unknown_fields=True
        )
        single = msgspec.json.Decoder(record)
        self.one, self._lines = single.decode, single.decode_lines
        self._one_or_array = msgspec.json.Decoder(list[record] | record).decode
        self._width = max(len(fields), len(layout.columns.sensors))

    def rows(self, body: bytes) -> list[tuple[Any, ...]]:
        if len(body) * self._width > MAX_CELLS:  # even `{}` gets a field for every sensor
            objects = np.count_nonzero(np.frombuffer(body, np.uint8) == ord("{"))
            if objects * self._width > MAX_CELLS:
                raise ValueError
        is_lines = body[:1] == b"{" and b"\n{" in body
        records: Any = (self._lines if is_lines else self._one_or_array)(body)
        return list(map(astuple, records)) if type(records) is list else [astuple(records)]


def parse_records(body: bytes, columns: Columns) -> list[Any]:
    """The records of a body as Python objects. A line that is not JSON stays as text."""
    if body.count(b"{") + body.count(b"[") > MAX_CONTAINERS:
        raise TooLargeError(
            f"the body holds more than {MAX_CONTAINERS:,} JSON objects and arrays; "
            f"send at most {MAX_RECORDS:,} records at a time"
        )
    body = body.removeprefix(codecs.BOM_UTF8).strip()
    try:
        content = from_json(body)  # unlike msgspec, it takes bare NaN and Infinity
    except ValueError as error:
        lines = body.split(b"\n", MAX_RECORDS) if body.startswith(b"{") else []
        check_table_size(len(lines))
        content = [_parse_line(line) for line in lines if line.strip()]
        if sum(isinstance(line, dict) for line in content) < max(len(content) / 2, 1):
            raise LatentwatchError(f"the body is not JSON: {error}") from None
    return telegraf.flatten(content, columns)


def _parse_line(line: bytes) -> object:
    try:
        return from_json(line)
    except ValueError:
        return line.decode(errors="replace")


def _portions(body: bytes) -> Iterator[bytes]:
    """Cut an array into arrays, or lines into lines. A cut inside a record leaves invalid JSON."""
    opening, closing = (b"[", b"]") if body.startswith(b"[") else (b"", b"")
    whole, start = memoryview(body), len(opening)
    while cut := _BETWEEN_RECORDS.search(body, start + PORTION_BYTES):
        if (cut[1] == b",") != bool(opening):
            break
        yield b"".join((opening, whole[start : cut.start() + 1], closing))
        start = cut.end() - 1
    yield opening + body[start:]
