"""Read JSON as senders really write it: with words for numbers, bare NaN, or a bad line."""

import codecs
import math
import re
import reprlib
from typing import Any

from pydantic_core import from_json

from latentwatch.batch import DECIMAL_COMMA, WORDS
from latentwatch.errors import LatentwatchError, TooLargeError
from latentwatch.formats import telegraf
from latentwatch.model.manifest import Columns

MAX_RECORDS = 100_000  # in one request or stream entry
MAX_CONTAINERS = 5 * MAX_RECORDS  # JSON objects and arrays, which cost far more memory than text


def decode_any(body: bytes, columns: Columns) -> list[Any]:
    """The records of JSON, JSON Lines or Telegraf. A line that is no JSON stays as text."""
    if body.count(b"{") + body.count(b"[") > MAX_CONTAINERS:
        raise TooLargeError(
            f"the body holds more than {MAX_CONTAINERS:,} JSON objects and arrays; "
            f"send at most {MAX_RECORDS:,} records at a time"
        )
    body = body.removeprefix(codecs.BOM_UTF8).strip()
    try:
        content = from_json(body)  # takes bare NaN and Infinity
    except ValueError as error:
        lines = body.split(b"\n", MAX_RECORDS) if body.startswith(b"{") else []
        check_count(len(lines))
        content = [_decode_line(line) for line in lines if line.strip()]
        if sum(isinstance(line, dict) for line in content) < max(len(content) / 2, 1):
            raise LatentwatchError(f"the body is not JSON: {error}") from None
    if isinstance(content, dict) and isinstance(content.get("metrics"), list):
        content = content["metrics"]
    items = content if isinstance(content, list) else [content]
    check_count(len(items))
    return telegraf.merge(items, columns) if items and telegraf.is_metric(items[0]) else items


def _decode_line(line: bytes) -> object:
    try:
        return from_json(line)
    except ValueError:
        return line.decode(errors="replace")


def check_count(records: int) -> None:
    if records > MAX_RECORDS:
        raise TooLargeError(f"the body holds over {MAX_RECORDS:,} records; send it in parts")


def as_number(sensor: str, value: object) -> float:
    if value is None:
        return math.nan
    if isinstance(value, str | int):
        text = str(value).strip().lower()  # by way of text, a huge integer becomes infinity
        if re.match(DECIMAL_COMMA, text):
            text = text.replace(",", ".")
        try:
            return WORDS[text] if text in WORDS else float(text)
        except ValueError:
            pass
    raise LatentwatchError(f"sensor {sensor!r} holds {reprlib.repr(value)}, which is not a number")
