import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentwatch import LatentwatchError
from latentwatch.columns import Columns
from latentwatch.errors import TooLargeError
from latentwatch.formats import block
from latentwatch.formats.json import JsonReader
from latentwatch.formats.records import combine
from latentwatch.formats.timestamps import to_seconds
from latentwatch.limits import MAX_RECORDS

COLUMNS = Columns(sensors=("a", "b"), time_column="stamp", tag_columns=("site",))


def read(body, columns=COLUMNS):
    """Twice, because a reader takes another path once it has learned a body's keys."""
    reader = JsonReader(columns)
    first, again = (combine([reader.read(body)], columns) for _ in range(2))
    np.testing.assert_array_equal(first.values, again.values)
    assert (first.meta, first.rejected) == (again.meta, again.rejected)
    return again


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("21.5", 21.5),
        ('"21.5"', 21.5),
        ('" 21.5 "', 21.5),
        ('"21,5"', 21.5),
        ('"0,006"', 0.006),
        ('"1,234.5"', 1234.5),
        ('"1.234,5"', 1234.5),
        ('"1 234,5"', 1234.5),
        ('"\\u22123"', -3),
        ("true", 1),
        ('"False"', 0),
        ("1e999", math.inf),
        ("-Infinity", -math.inf),
        ('"inf"', math.inf),
        ("9" * 400, math.inf),
    ],
)
def test_a_value_is_read_as_a_person_would(text, value):
    batch = read(f'{{"b": 2, "unknown": [1], "a": {text}}}'.encode())
    assert batch.values.tolist() == [[value, 2]]
    assert not batch.rejected


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ('{"c": 2}', "no value for 'a', 'b'; a score needs 2 of the 2 sensors"),
        ('{"sensor": "c", "value": 2}', "the model has no sensor 'c'"),
        ('{"a": null, "b": 2}', "no value for 'a'"),
        ('{"a": NaN, "b": "Bad"}', "no value for 'a', 'b'"),
        ('{"a": 1, "b": 2, "asset": {}}', "'asset' must be a number or text"),
        (json.dumps({"a": 1, "b": 2, "id": "x" * 257}), "at most 256 characters"),
        (json.dumps({"a": 1, "b": 2, "asset": 10**300}), "at most 256 characters"),
        ("7", "must be a JSON object"),
    ],
)
def test_a_bad_record_hurts_only_itself(record, reason):
    batch = read(f'[{{"a": 1, "b": 2}}, {record}, {{"a": 3, "b": 4}}]'.encode())
    assert list(batch.rejected) == [1]
    assert reason in batch.rejected[1]
    assert batch.usable().values.tolist() == [[1, 2], [3, 4]]


def test_the_training_column_names_work_beside_the_standard_ones():
    batch = read(b'[{"a":1,"b":2,"stamp":5,"site":"x"}, {"a":1,"b":2,"time":6,"id":0}]')
    assert batch.meta == {"asset": [None] * 2, "time": [5, 6], "id": [None, 0], "site": ["x", None]}


def test_a_byte_order_mark_is_passed_over():
    assert read(b'\xef\xbb\xbf{"a": 1, "b": 2}').values.tolist() == [[1, 2]]


def test_sensor_names_may_hold_quotes_and_backslashes():
    names = ("\\\\historian\\flow", '2" pipe')
    body = json.dumps(dict(zip(names, (1, 2), strict=True))).encode()
    assert read(body, Columns(sensors=names)).values.tolist() == [[1, 2]]


@pytest.mark.parametrize("body", [b"", b"{", b"\xff", b"[" * 100_000, b'{"x":' + b"[" * 100_000])
def test_what_is_not_json_is_named_as_such(body):
    with pytest.raises(LatentwatchError, match="not JSON"):
        read(body)


@pytest.mark.parametrize("item", [b'{"a":1,"b":2}', b"{}", b"[[[[[[]]]]]]"])
def test_too_many_records_are_refused(item):
    with pytest.raises(TooLargeError, match="100,000"):
        read(b"[" + b",".join([item] * (MAX_RECORDS + 1)) + b"]")


@pytest.mark.parametrize("text", ['"I/O Timeout"', '"1,234"', '"1_0"', "[1]", '{"v": 1}'])
def test_text_in_one_sensor_makes_only_that_reading_missing(text):
    batch = read(f'{{"a": 1, "b": {text}, "c": 3}}'.encode(), Columns(sensors=tuple("abc")))
    assert (batch.missing("abc"), batch.rejected) == ({0: ["b"]}, {})


def test_keys_match_whatever_their_case_and_spacing_and_the_exact_one_wins():
    columns = Columns(sensors=("flow rate", "T", "t"))
    batch = read(b'{"FlowRate": 1, "T": 2, "t": 3, " Asset": "x", "ID": 4}', columns)
    assert (batch.values.tolist(), batch.meta["asset"], batch.meta["id"]) == (
        [[1, 2, 3]],
        ["x"],
        [4],
    )
    batch = read(b'[{"FLOW RATE": 9, "flow rate": 1, "T ": 2, "t": 3}, {"FLOW RATE": 9}]', columns)
    np.testing.assert_array_equal(batch.values, [[1, np.nan, 3], [9, np.nan, np.nan]])


def test_a_flat_record_may_have_the_keys_of_telegraf():
    body = b'{"a": 1, "b": 2, "fields": {"x": 1}, "metrics": []}'
    assert read(body).values.tolist() == [[1, 2]]


def test_telegraf_is_still_read_after_a_flat_record_has_had_its_keys():
    reader = JsonReader(COLUMNS)
    reader.read(b'{"a": 1, "b": 2, "fields": 0, "name": "x"}')
    assert reader.read(b'{"name": "x", "fields": {"a": 3, "b": 4}}').values.tolist() == [[3, 4]]


@pytest.mark.parametrize(
    "time",
    [
        *("2026-01-31T08:30:00Z", "2026-01-31 09:30+01:00", "2026-01-31 08.30", "31.01.2026 8:30"),
        *("1/31/2026 8:30 AM", "Sat, 31 Jan 2026 03:00:00 -0530", "20260131T083000"),
        *(1769848200, "1769848200000", 1769848200e9, "2026-01-31 \uff10\uff18:\uff13\uff10"),
    ],
)
def test_times_are_read_in_any_usual_form(time):
    assert to_seconds([time]).tolist() == [1769848200]


def test_a_time_that_is_not_certain_is_not_read():
    times = [None, "soon", 10**400, 1e300, "inf", True, "03/04/2026", "2026-01-31 25:61"]
    assert np.isnan(to_seconds(times)).all()
    assert to_seconds(["03/04/2026"], "mdy") == to_seconds(["2026-03-04"])


def test_a_block_is_matched_to_another_model_by_name():
    content = block.encode(read(b'{"a": 1, "b": 2}'), COLUMNS.sensors)
    assert block.decode(content, Columns(sensors=("b", "a"))).values.tolist() == [[2, 1]]
    wider = Columns(sensors=("b", "c", "a"))
    assert block.decode(content, wider).missing(wider.sensors) == {0: ["c"]}


@given(st.data())
def test_a_damaged_block_is_read_or_refused_but_never_crashes(data):
    content = bytearray(block.encode(read(b'{"a":1,"b":2,"id":"x"}'), COLUMNS.sensors))
    content[data.draw(st.integers(4, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        batch = block.decode(bytes(content[: data.draw(st.integers(4, len(content)))]), COLUMNS)
    except LatentwatchError as error:
        assert "damaged" in str(error)
    else:
        assert np.shape(batch.values) == (len(batch.meta["id"]), 2)


@pytest.mark.parametrize("note", ["plain", "},{", [{}, {}]])
def test_a_long_body_reads_the_same_wherever_it_is_cut(note):
    records = [{"a": row, "note": note, "b": row / 2, "id": row} for row in range(12_000)]
    lines = "\r\n".join(map(json.dumps, records))
    for body in (json.dumps(records), json.dumps(records, indent=1), lines):
        batch = read(body.encode())
        assert batch.values.tolist() == [[row, row / 2] for row in range(12_000)]
        assert batch.meta["id"] == list(range(12_000))


def test_a_block_of_single_readings_holds_only_those():
    columns = Columns(sensors=tuple(f"s{number}" for number in range(500)))
    records = [{"sensor": "s7", "value": 1.5}, {"s499": None}, {"s0": 2, "s1": 3}] * 40
    batch = combine([JsonReader(columns).read(json.dumps(records).encode())], columns)
    content = block.encode(batch, columns.sensors)
    assert len(content) < 6000
    assert block.decode(content, columns).values.tobytes() == batch.values.tobytes()
