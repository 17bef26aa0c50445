"""Patterns, payloads, names and node files."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentwatch import LatentwatchError
from latentwatch.columns import Columns
from latentwatch.connectors.mapping import SensorMapping
from latentwatch.connectors.mqtt.payloads import read_payload
from latentwatch.connectors.mqtt.topics import Pattern, subscriptions
from latentwatch.connectors.opcua.nodes import Tag, read_nodes
from latentwatch.connectors.report import Report
from latentwatch.connectors.spool import Spool

COLUMNS = Columns(
    sensors=("flow", "Motor Current", "temp", "vib_1", "v"), asset_column="unit", time_column="at"
)


def sent(topic, payload, lines=None, **renames):
    """What the service gets for one message, with no key for a time that is not given."""
    patterns = map(Pattern, ("plant/{asset}/{sensor}", "plant/{asset}", "all"))
    match = next(filter(None, (pattern.match(topic) for pattern in patterns)))
    content = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    mapping = SensorMapping(COLUMNS, renames, Report(([] if lines is None else lines).append))
    records = json.loads(mapping.encode(read_payload(content, match))[0])
    return [{k: x for k, x in record.items() if (k, x) != ("time", None)} for record in records]


@pytest.mark.parametrize(
    ("payload", "value"),
    [
        (b"55.1", 55.1),
        (b" 55,1\r\n", 55.1),
        (b"\xef\xbb\xbf7\0\0", 7),
        (b"true", True),
        (b"True", 1),
        (b"OFF", 0),
        (b'"on"', 1),
        (b"null", None),
        (b"ERR", None),
        (b"1" + b"0" * 400, math.inf),
        (b'{"Value": 3, "unit": "bar", "name": "FT101"}', 3),
        (b'{"flow": 3}', 3),
    ],
)
def test_a_topic_for_one_tag(payload, value):
    assert sent("plant/p/flow", payload) == [{"asset": "p", "flow": value}]


@pytest.mark.parametrize(
    ("payload", "records"),
    [
        (
            {"ts": 5, "Motor": {"current": 1}, "d": {"FLOW": 2}, "vib": [3, 4], "v": 230},
            [{"time": 5, "Motor Current": 1, "flow": 2, "vib_1": 4, "v": 230}],
        ),
        (
            [{"time": 5, "flow": 1}, {"time": 6, "flow": 2}],
            [{"time": 5, "flow": 1}, {"time": 6, "flow": 2}],
        ),
        ({"meta": {"timestamp": 5}, "data": {"flow": 1}}, [{"time": 5, "flow": 1}]),
        (
            {"time": 5, "flow": {"value": 1}, "temp": {"value": 2, "time": 4}},
            [{"time": 5, "flow": 1}, {"time": 4, "temp": 2}],
        ),
        (
            {"timestamp": 9, "values": [{"id": "Line1.P.Flow", "v": 1, "q": False, "t": 5}]},
            [{"time": 5, "sensor": "flow", "value": 1, "quality": False}],
        ),
        ({"asset": "other", "sensor": "temp", "value": 2}, [{"temp": 2}]),
        (
            {"unit": "other", "at": "10:00", "id": 3, "temp": 2},
            [{"at": "10:00", "id": 3, "temp": 2}],
        ),
        ({"temp": 1, "ambient": {"temp": 2}}, [{"temp": 1}]),
    ],
)
def test_json_for_one_asset(payload, records):
    assert sent("plant/p", payload) == [{"asset": "p", **record} for record in records]


@pytest.mark.parametrize("key", ["asset", "unit"])
def test_the_payload_names_the_asset_if_the_topic_does_not(key):
    assert sent("all", {key: "p", "flow": 1}) == [{"asset": "p", "flow": 1}]


def test_any_key_can_be_renamed():
    records = sent("all", {"dev": "p", "t": 5, "FT": 1}, dev="asset", t="time", ft="flow")
    assert records == [{"asset": "p", "time": 5, "flow": 1}]


def test_two_names_for_one_sensor_are_not_mixed():
    payload, lines = {"motor": {"temp": 1}, "ambient": {"temp": 2}, "flow": 3}, []
    assert sent("plant/p", payload, lines) == [{"asset": "p", "flow": 3}]
    assert "--rename" in lines[0] and "ambient.temp and motor.temp" in lines[0]


def test_any_payload_is_stored_or_called_unreadable(tmp_path):
    keys = st.sampled_from(["value", "time", "quality", "asset", "name", "meta", "flow", "unit"])
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
    nested = st.recursive(scalars, lambda x: st.lists(x) | st.dictionaries(keys, x), max_leaves=12)
    spool = Spool(tmp_path / "spool", 10**6)
    mapping = SensorMapping(COLUMNS, {}, Report(lambda _: None))

    @given(st.binary() | nested.map(lambda content: json.dumps(content).encode()))
    def check(payload):
        try:
            records = read_payload(payload, Pattern("#").match("flow"))
        except ValueError as error:
            assert str(error).startswith("it ")
        else:
            spool.append(records, {})
            spool.seal(mapping.encode)
            spool.finish_request()
            assert spool.waiting() == 0

    check()
    spool.close()


@pytest.mark.parametrize(
    ("pattern", "topic", "subscription", "found"),
    [
        ("a/+/{asset}/{sensor}", "a/b/p/flow", "a/+/+/+", ("p", "flow")),
        ("{asset}/{asset}/pv-{sensor}", "hall/p/pv-flow", "+/+/+", ("hall/p", "flow")),
        ("a.b/{asset}/#", "a.b/p", "a.b/+/#", ("p", None)),
        ("a.b/{asset}/#", "axb/p/flow", "a.b/+/#", None),
    ],
)
def test_patterns(pattern, topic, subscription, found):
    match = Pattern(pattern).match(topic)
    assert (Pattern(pattern).filter, match and match[:2]) == (subscription, found)


def test_only_subscriptions_that_overlap_are_merged():
    assert subscriptions(["a/+/x", "a/b/+", "a/+", "c/+", "c/d/#"]) == ["a/+", "a/+/+", "c/+/#"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("node,asset,sensor\nns=2;s=Kühler.T,Kühler,temp\n", "utf-8"),
        ("Sensor, Asset, Node, Note\r\ntemp,Kühler,ns=2;s=Kühler.T,\r\n,,,\r\n", "utf-8-sig"),
        ('sep=;\r\nNode;Asset;Sensor\r\n"ns=2;s=Kühler.T";Kühler;temp\r\n;;\r\n', "cp1252"),
        ("node;asset;sensor\nns=2;s=Kühler.T;Kühler;temp\n", "utf-8"),
        ("node\tasset\tsensor\r\nns=2;s=Kühler.T\tKühler\ttemp\r\ni=1\tx\t\r\n", "utf-16"),
    ],
)
def test_node_files_as_people_and_spreadsheets_write_them(text, encoding, tmp_path):
    (tmp_path / "nodes.csv").write_bytes(text.encode(encoding))
    assert read_nodes(tmp_path / "nodes.csv") == [Tag("ns=2;s=Kühler.T", "Kühler", "temp")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("node,sensor\ni=1,flow", "no such heading"),
        ("PK\3\4\24\0\0\0\10\0\0\0", "save it as CSV"),
        ("node,asset,sensor", "lists no node"),
        (
            "node,asset,sensor\ni=1,p,flow\nPump1.Temp,p,temp",
            "line 3, 'Pump1.Temp' is not a node id",
        ),
        ("node,asset,sensor\nns=70000;i=1,p,flow", "is not a node id"),
        ("node,asset,sensor\ni=1,p,flow\ni=2,p,Flow", "line 3 gives a second node"),
    ],
)
def test_a_bad_node_file_is_explained(text, cause, tmp_path):
    (tmp_path / "nodes.csv").write_text(text)
    with pytest.raises(LatentwatchError, match=cause):
        read_nodes(tmp_path / "nodes.csv")
