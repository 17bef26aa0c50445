import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentwatch import LatentwatchError
from latentwatch.errors import TooLargeError
from latentwatch.formats import block
from latentwatch.formats.json import MAX_RECORDS
from latentwatch.formats.records import RecordReader, Rows
from latentwatch.model.manifest import Columns

COLUMNS = Columns(sensors=("a", "b"), time_column="stamp", tag_columns=("site",))
READER = RecordReader(COLUMNS)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("21.5", 21.5),
        ('"21.5"', 21.5),
        ('" 21.5 "', 21.5),
        ('"21,5"', 21.5),
        ('"0,006"', 0.006),
        ("true", 1),
        ('"False"', 0),
        ("1e999", math.inf),
        ("-Infinity", -math.inf),
        ('"inf"', math.inf),
        ("9" * 400, math.inf),
    ],
)
def test_a_value_is_read_as_a_person_would(text, value):
    batch = READER.read(f'{{"b": 2, "unknown": [1], "a": {text}}}'.encode())
    assert batch.values.tolist() == [[value, 2]]
    assert not batch.rejected


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ('{"b": 2}', "no value for 'a'; a score needs 2 of the 2 sensors"),
        ('{"a": null, "b": 2}', "no value for 'a'"),
        ('{"a": NaN, "b": "Bad"}', "no value for 'a', 'b'"),
        ('{"a": "oops", "b": 2}', "sensor 'a' holds 'oops', which is not a number"),
        ('{"a": "1,234", "b": 2}', "sensor 'a' holds '1,234'"),
        ('{"a": [1], "b": 2}', "sensor 'a' holds [1]"),
        ('{"a": 1, "b": 2, "asset": {}}', "'asset' must be a number or text"),
        (json.dumps({"a": 1, "b": 2, "id": "x" * 257}), "at most 256 characters"),
        ("7", "must be a JSON object"),
    ],
)
def test_a_bad_record_hurts_only_itself(record, reason):
    batch = READER.read(f'[{{"a": 1, "b": 2}}, {record}, {{"a": 3, "b": 4}}]'.encode())
    assert list(batch.rejected) == [1]
    assert reason in batch.rejected[1]
    assert batch.usable().values.tolist() == [[1, 2], [3, 4]]


def test_the_training_column_names_work_beside_the_standard_ones():
    batch = READER.read(b'[{"a":1,"b":2,"stamp":5,"site":"x"}, {"a":1,"b":2,"time":6,"id":0}]')
    assert batch.meta == {"asset": [None] * 2, "time": [5, 6], "id": [None, 0], "site": ["x", None]}


def test_a_byte_order_mark_is_passed_over():
    assert READER.read(b'\xef\xbb\xbf{"a": 1, "b": 2}').values.tolist() == [[1, 2]]


def test_sensor_names_may_hold_quotes_and_backslashes():
    names = ("\\\\historian\\flow", '2" pipe')
    body = json.dumps(dict(zip(names, (1, 2), strict=True))).encode()
    assert RecordReader(Columns(sensors=names)).read(body).values.tolist() == [[1, 2]]


@pytest.mark.parametrize("body", [b"", b"{", b"\xff", b"[" * 100_000, b'{"x":' + b"[" * 100_000])
def test_what_is_not_json_is_named_as_such(body):
    with pytest.raises(LatentwatchError, match="not JSON"):
        READER.read(body)


@pytest.mark.parametrize("item", [b'{"a":1,"b":2}', b"{}", b"[[[[[[]]]]]]"])
def test_too_many_records_are_refused(item):
    with pytest.raises(TooLargeError, match="100,000"):
        READER.read(b"[" + b",".join([item] * (MAX_RECORDS + 1)) + b"]")


@given(
    st.lists(st.tuples(st.floats(allow_nan=False), st.floats(allow_nan=False), st.text(min_size=1)))
)
def test_json_pairs_and_blocks_give_the_same_batch(rows):
    from_json = READER.read(json.dumps([{"b": b, "a": a, "asset": x} for a, b, x in rows]).encode())
    read = Rows()
    for a, b, asset in rows:
        pairs = [part.encode() for part in ("asset", asset, "a", repr(a), "b", repr(b))]
        READER.add_pairs(read, pairs[::2], pairs)
    from_block = block.decode(block.encode(from_json, COLUMNS.sensors), COLUMNS)
    for batch in (from_json, READER.batch(read), from_block):
        assert batch.values.tolist() == [[a, b] for a, b, _ in rows]
        assert batch.meta["asset"] == [asset for *_, asset in rows]


def test_a_block_is_matched_to_another_model_by_name():
    content = block.encode(READER.read(b'{"a": 1, "b": 2}'), COLUMNS.sensors)
    assert block.decode(content, Columns(sensors=("b", "a"))).values.tolist() == [[2, 1]]
    wider = Columns(sensors=("b", "c", "a"))
    assert block.decode(content, wider).missing(wider.sensors) == {0: ["c"]}


@given(st.data())
def test_a_damaged_block_is_read_or_refused_but_never_crashes(data):
    content = bytearray(block.encode(READER.read(b'{"a":1,"b":2,"id":"x"}'), COLUMNS.sensors))
    content[data.draw(st.integers(4, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        batch = block.decode(bytes(content[: data.draw(st.integers(4, len(content)))]), COLUMNS)
    except LatentwatchError as error:
        assert "damaged" in str(error)
    else:
        assert np.shape(batch.values) == (len(batch.meta["id"]), 2)


@given(
    st.lists(
        st.dictionaries(st.sampled_from("abcdx"), st.none() | st.floats(-1e9, 1e9), min_size=1),
        min_size=1,
        max_size=6,
    )
)
def test_records_with_gaps_read_alike_on_every_path(records):
    reader, rows = RecordReader(Columns(sensors=tuple("abcd"))), Rows()
    for record in records:
        reader.add_record(rows, record)
    expected, bodies = reader.batch(rows), [json.dumps(record).encode() for record in records]
    batches = [reader.read(json.dumps(records).encode()), reader.read(b"\n".join(bodies))]
    for batch in batches if expected.rejected else [*batches, reader.read_each(bodies)]:
        np.testing.assert_array_equal(batch.values, expected.values)
        assert batch.rejected == expected.rejected


@pytest.mark.parametrize("note", ["plain", "},{", [{}, {}]])
def test_a_long_body_reads_the_same_wherever_it_is_cut(note):
    records = [{"a": row, "note": note, "b": row / 2, "id": row} for row in range(12_000)]
    lines = "\r\n".join(map(json.dumps, records))
    for body in (json.dumps(records), json.dumps(records, indent=1), lines):
        batch = READER.read(body.encode())
        assert batch.values.tolist() == [[row, row / 2] for row in range(12_000)]
        assert batch.meta["id"] == list(range(12_000))
