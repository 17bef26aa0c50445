"""When an unchanged value is repeated, with a period of 10 s and a source clock 1000 s ahead."""

from latentwatch.connectors.heartbeat import Heartbeat
from latentwatch.connectors.records import Reading

PERIOD, AHEAD = 10, 1000


def play(changes, until):
    """`changes` gives, by the second, the tags that change. Returns the repeats' times and tags."""
    heartbeat, repeats = Heartbeat(), []
    for now in range(until):
        readings = [Reading("p", name, now + AHEAD, now) for name in changes.get(now, "")]
        found = heartbeat.follow(readings, now, PERIOD) + heartbeat.beat(now, PERIOD)
        assert all(reading.seconds <= now + AHEAD for reading in found)
        repeats += [(reading.seconds - AHEAD, reading.name) for reading in found]
    return repeats


def test_tags_that_change_every_period_are_not_repeated_despite_jitter():
    assert play({0: "ab", 9: "a", 11: "b", 22: "ab", 29: "b", 31: "a"}, 40) == []


def test_a_set_point_goes_with_the_readings_of_the_other_tags():
    assert play({0: "as", 10: "a", 20: "a", 30: "a"}, 35) == [(20, "s"), (30, "s")]


def test_a_quiet_asset_is_repeated_once_a_period_and_never_overtakes_a_reading():
    assert play({3: "a", 35: "a"}, 62) == [(13, "a"), (23, "a"), (45, "a"), (55, "a")]


def test_no_period_is_skipped_before_a_change():
    heartbeat = Heartbeat()
    heartbeat.follow([Reading("p", "a", 1000, 1)], 0, 1)
    repeats = heartbeat.beat(2.9, 1) + heartbeat.follow([Reading("p", "a", 1003, 2)], 3, 1)
    assert [reading.seconds for reading in repeats] == [1001, 1002]


def test_every_tenth_repeat_gives_the_value():
    heartbeat = Heartbeat()
    heartbeat.follow([Reading("p", "a", 1000, 7)], 0, 1)
    repeats = [reading.value for now in range(22) for reading in heartbeat.beat(now, 1)]
    assert repeats == (["unchanged"] * 9 + [7]) * 2


def test_one_tag_that_lags_does_not_set_the_clock_back():
    heartbeat = Heartbeat()
    heartbeat.follow([Reading("p", "a", 1000, 1)], 0, PERIOD)
    heartbeat.follow([Reading("p", "b", 900, 1)], 1, PERIOD)
    assert [reading.seconds for reading in heartbeat.beat(15, PERIOD)] == [1010, 1010]
