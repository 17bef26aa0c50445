"""The decode stage over HTTP: read request bodies as one batch."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from latentwatch.batch import Batch
from latentwatch.errors import LatentwatchError
from latentwatch.formats import block
from latentwatch.formats.json import JsonReader
from latentwatch.formats.records import Decoded, combine
from latentwatch.limits import check_table_size

ARROW = b"\xff\xff\xff\xff"  # the first bytes of an Arrow stream
HEADER_LINES = 100  # that a CSV body may have beside its records

# A CSV header may start with a unit, as in "[kW] Power".
is_json = re.compile(rb"(\xef\xbb\xbf)?\s*+(\{|\[(?![^{\]\n]{1,20}\]\s*\w)|$)").match
_is_utf16_json = re.compile(rb"(\xff\xfe|\xfe\xff)?[\0\s]*+(\[[\0\s]*+)?{").match


@dataclass(frozen=True, slots=True)
class DecodedBodies:
    batch: Batch
    bounds: list[tuple[int, int]]  # each body's rows in the batch
    errors: dict[int, LatentwatchError]  # for each body that could not be read, and has no rows
    skipped: dict[int, dict[str, int]]  # for each CSV body with parts that are no record


def decode_bodies(bodies: Sequence[bytes], reader: JsonReader) -> DecodedBodies:
    parts, counts, errors, skipped = [], [], {}, {}
    for number, body in enumerate(bodies):
        try:
            part, passed_over = _decode(body, reader)
            parts.append(part)
            counts.append(len(part))
            if passed_over:
                skipped[number] = passed_over
        except LatentwatchError as error:
            errors[number] = type(error)(str(error))  # its traceback would hold the parsed body
            counts.append(0)
    bounds = list(pairwise(accumulate(counts, initial=0)))
    return DecodedBodies(combine(parts, reader.columns), bounds, errors, skipped)


def _decode(body: bytes, reader: JsonReader) -> tuple[Decoded, dict[str, int]]:
    """The first bytes tell the format, since senders seldom set the content type."""
    if is_json(body):
        return reader.read(body), {}
    if _is_utf16_json(body):
        return reader.read(body.decode(json.detect_encoding(body), "replace").encode()), {}
    if body.startswith(block.MAGIC):
        return block.decode(body, reader.columns), {}
    # These need polars, which a service that gets only JSON never loads.
    from latentwatch.formats.arrow import read_arrow
    from latentwatch.formats.frame import read_frame
    from latentwatch.tables.reader import Reader

    if body.startswith(ARROW):
        return read_arrow(body, reader.columns), {}
    check_table_size(max(body.count(b"\n"), body.count(b"\r")) - HEADER_LINES)
    csv = Reader(reader.columns)
    try:
        table = csv.read_bytes(body)
    except LatentwatchError as error:
        raise type(error)(f"the body is not JSON, and as CSV: {error}") from None
    return read_frame(table, reader.columns), csv.notices.skipped()
