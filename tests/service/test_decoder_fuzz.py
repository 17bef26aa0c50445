"""No body gives an exception, a warning or a 500. Set FUZZ_EXAMPLES for a long, unseeded run."""
# ruff: noqa: RUF001

import gzip
import io
import json
import os
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import SimpleNamespace

import msgspec
import numpy as np
import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from latentwatch import LatentwatchError
from latentwatch.columns import Columns
from latentwatch.formats import block, timestamps
from latentwatch.formats.json import JsonReader
from latentwatch.formats.names import fold
from latentwatch.formats.numbers import parse_number, proven_mark, read_number
from latentwatch.formats.pairs import PairsReader
from latentwatch.formats.records import combine
from latentwatch.streams.keys import Keys
from latentwatch_service.api.body import decode_bodies
from latentwatch_service.api.replies import record_responses
from latentwatch_service.api.routes import ingest, score
from latentwatch_service.api.uploads import gunzip
from latentwatch_service.detector.detector import Detector
from tests.records import HEALTHY, SENSORS

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzz = settings(
    max_examples=EXAMPLES or 50, derandomize=not EXAMPLES, suppress_health_check=list(HealthCheck)
)


def joined(*parts):
    return st.tuples(*(st.sampled_from(x.split("|")) for x in parts)).map("".join)


DATES = joined(
    "2026|0000|9999|1|01|31|13|２０２６|٢٠٢٦|Jan|Mon, 5|ſep|²",
    "-|/|.| ",
    "01|2|13|00|feb|１２|MAY|aprİl",
    "-|/|.|, ",
    "01|30|2026|0|69|０１",
    "| |T|_",
    "|12:30|24:00:00|１２:３０|23:59:60.5|1.30.00,5|99:99|00:00:00.1234567891",
    "|Z| pm|+05:30|-99|+2400| utc|+٠٥|+05:",
)
NUMBERS = joined("|-|−|+| ", "1|1,234|1.234|1 234|١٢|0|²|" + "9" * 400, "|.5|,5|.|e999|e-999|_0|e")
WORDS = st.sampled_from(
    ["", " ", "nan", "inf", "true", "Total", "time", '"', "\0", "x" * 257, *SENSORS]
)
TEXTS = DATES | NUMBERS | WORDS | st.text(max_size=6)
INTEGERS = st.integers() | st.sampled_from([2**63, 2**64, -(2**63) - 1, 10**300, 10**400])
SCALARS = st.none() | st.booleans() | INTEGERS | st.floats() | TEXTS
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(TEXTS, SCALARS, max_size=2)
ODD_KEYS = "tag|value|date|Time|ASSET|Flow|fields|metrics|_at|_tag|^.*$|*|column_1|\U0010ffff0"
KEYS = (
    st.sampled_from(["asset", "time", "id"]) | st.sampled_from(SENSORS) | joined(ODD_KEYS) | TEXTS
)
RECORDS = st.dictionaries(KEYS, VALUES, max_size=3).map(lambda odd: HEALTHY | odd)
METRICS = st.fixed_dictionaries(
    {"fields": RECORDS | VALUES},
    optional={"name": VALUES, "timestamp": VALUES, "tags": st.dictionaries(KEYS, VALUES) | VALUES},
)
ITEMS = st.lists(RECORDS | VALUES, max_size=4) | st.lists(METRICS | RECORDS, max_size=4)
ENCODINGS = st.sampled_from(["utf-8"] * 6 + ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
JSON = st.builds(
    lambda text, encoding: text.encode(encoding, "replace"),
    (RECORDS | ITEMS | ITEMS.map(lambda x: {"metrics": x})).map(json.dumps)
    | ITEMS.map(lambda items: "\n".join(map(json.dumps, items))),
    ENCODINGS,
)
MOMENTS = st.sampled_from(["2026-01-01T08:00:00", "2026-01-01T08:00:07", "01/02/2026", "08:00"])


@st.composite
def tables(draw, cells):
    """Columns by name: wide or long, and each of one kind of cell."""
    rows = draw(st.integers(0, 7))

    def column(kind):
        return draw(st.lists(kind, min_size=rows, max_size=rows))

    table = {name: [value] * rows for name, value in HEALTHY.items()}
    if not draw(st.integers(0, 2)):
        times = column(draw(st.sampled_from([MOMENTS, st.integers(0, 9), st.floats()])))
        tags = column(draw(st.sampled_from([st.sampled_from(SENSORS), KEYS])))
        table = {"time": times, "tag": tags, "value": [1.5] * rows}
    for key in draw(st.lists(KEYS, max_size=3)):
        table[key] = column(draw(st.sampled_from(cells)))
    return table


@st.composite
def csv_bodies(draw):
    table = draw(tables([DATES, NUMBERS, MOMENTS, MOMENTS | DATES, SCALARS, st.just("")]))
    separator, form = draw(joined(",|,|;|\t| ")), draw(joined('{}|{}|"{}"'))
    rows = [list(table), *zip(*table.values(), strict=True)]
    for odd in draw(st.lists(st.lists(TEXTS, max_size=12), max_size=2)):
        rows.insert(draw(st.integers(0, len(rows))), odd)
    lines = (separator.join(map(form.format, row)) for row in rows)
    return draw(joined("\n|\r\n|\r")).join(lines).encode(draw(ENCODINGS), "replace")


@st.composite
def arrow_bodies(draw):
    whole = st.integers(-(2**63), 2**63 - 1)
    kinds = [TEXTS, DATES, whole, st.floats(), st.booleans(), st.none(), st.binary(max_size=3)]
    kinds += [st.just(x) for x in (date.max, datetime.min, time(), timedelta(1), Decimal("1.5"))]
    kinds += [st.lists(whole, max_size=2), st.fixed_dictionaries({"a": TEXTS}), whole, whole]
    columns = {}
    for name, cells in draw(tables([kind | st.none() for kind in kinds])).items():
        array = pyarrow.array(cells)
        if array.type == pyarrow.int64():
            zone = draw(st.sampled_from([None, "UTC", "+05:30", "Europe/Rome", "Nowhere"]))
            stamp = pyarrow.timestamp(draw(joined("s|ms|us|ns")), zone)
            others = [
                pyarrow.date64(),
                pyarrow.time64("ns"),
                pyarrow.duration("ms"),
                pyarrow.uint64(),
            ]
            array = array.view(draw(st.sampled_from([array.type, stamp, stamp, stamp, *others])))
        elif array.type == pyarrow.string() and draw(st.booleans()):
            array = array.dictionary_encode()
        columns[name] = array
    table, sink = pyarrow.table(columns), io.BytesIO()
    options = pyarrow.ipc.IpcWriteOptions(compression=draw(st.sampled_from([None, "lz4", "zstd"])))
    with pyarrow.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


@st.composite
def block_bodies(draw):
    sensors, rows = draw(st.just(SENSORS) | st.lists(KEYS, max_size=8)), draw(st.integers(0, 3))
    meta = draw(st.dictionaries(KEYS, st.lists(SCALARS, min_size=rows, max_size=rows), max_size=3))
    header = json.dumps({"sensors": sensors, "meta": meta}).encode()
    size = rows * len(sensors)
    values = np.array(draw(st.lists(st.floats(), min_size=size, max_size=size)), "<f8")
    return block.MAGIC + len(header).to_bytes(4, "little") + header + values.tobytes()


@st.composite
def mutated(draw, bodies):
    body = bytearray(draw(bodies))
    for _ in range(draw(st.sampled_from([0, 0, 0, 1, 1, 3]))):
        at, new = draw(st.randoms()).randint(0, len(body)), draw(st.binary(max_size=4))
        body[at : at + draw(st.sampled_from([len(new), len(new), 0, len(body)]))] = new
    return bytes(body)


FORMS = {"json": JSON, "csv": csv_bodies(), "arrow": arrow_bodies(), "block": block_bodies()}
BODIES = st.one_of(*FORMS.values())
EVERY_KIND = Columns(
    sensors=tuple(SENSORS),
    asset_column="ASSET",
    time_column="date",
    clock_column="Time",
    date_order="dmy",
    tag_columns=("tag", "^.*$"),
    missing_values=(0.0,),
)


@pytest.fixture(scope="module")
def detector(model):
    store = SimpleNamespace(replica="one", keys=Keys("pumps"), max_backlog=1000)
    return Detector("pumps", model, store)


@pytest.mark.parametrize("form", FORMS)
@fuzz
@given(data=st.data())
def test_any_body_is_scored_and_stored_or_refused(detector, form, data):
    body = data.draw(mutated(FORMS[form]))
    [reply] = score._score(detector, [body])
    assert reply.status_code in (200, 413, 422)
    decoded, _ = ingest._prepare([body], b"key", detector.active, detector.store)
    [reply] = record_responses(decoded, SENSORS, 202, lambda _, count: {"accepted": count})
    msgspec.json.decode(reply.body)
    timestamps.to_seconds(decoded.batch.meta["time"])
    stored = block.decode(
        block.encode(usable := decoded.batch.usable(), SENSORS), detector.active.reader.columns
    )
    assert (len(stored), stored.rejected) == (len(usable), {})


@fuzz
@given(mutated(BODIES))
def test_any_body_is_decoded_or_refused_for_a_model_with_every_kind_of_column(body):
    decoded = decode_bodies([body], JsonReader(EVERY_KIND))
    assert {len(column) for column in decoded.batch.meta.values()} == {len(decoded.batch)}


@fuzz
@given(mutated(JSON.map(lambda body: gzip.compress(body, mtime=0))))
def test_any_gzip_is_unpacked_or_refused(body):
    with suppress(LatentwatchError):
        gunzip(body)


@fuzz
@given(st.lists(st.tuples(KEYS, SCALARS), max_size=4), st.booleans(), st.binary(max_size=3))
def test_any_pairs_are_one_record(model, odd, has_sensors, tail):
    cells = [*HEALTHY.items()] * has_sensors + odd
    pairs = [str(x).encode() for pair in cells for x in pair] + [tail, tail]
    batch = combine([PairsReader(model.manifest, pairs[::2]).read(pairs)], model.manifest)
    assert len(model.score_batch(batch, 1.0, None)) == 1


@settings(fuzz, max_examples=6 * fuzz.max_examples)
@given(SCALARS | DATES, st.sampled_from([None, "dmy", "mdy", "ymd"]))
def test_any_value_is_read_as_a_name_a_number_and_a_time(value, order):
    fold(text := str(value)), proven_mark(text), parse_number(text, ","), parse_number(text, ".")
    assert isinstance(read_number(value), float)
    [seconds] = timestamps.to_seconds([value], order)
    assert not np.isinf(seconds)
    timestamps.format_time(seconds)


@fuzz
@given(mutated(BODIES | BODIES.map(lambda body: gzip.compress(body, mtime=0))))
def test_a_real_service_answers_any_body(shared_service, body):
    assert shared_service.post("/v1/score", body).status_code in (200, 413, 422)
    assert "Traceback" not in shared_service.log
