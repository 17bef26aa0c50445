"""What must hold of the output streams after a fault run."""

import math
import re
from collections import Counter, defaultdict

import numpy as np

from latentwatch.incidents.types import Rules


def written_once(entries):
    repeated = [x for x, count in Counter(x["event_id"] for x in entries).items() if count > 1]
    assert not repeated, f"written twice: {repeated}"


def match_offline_scores(events, scores, settled):
    """A record is judged by the threshold in force when it was sent, or by a later one."""
    ids = np.array([event["id"] for event in events])
    assert len(set(ids)) == len(events)
    np.testing.assert_allclose([event["score"] for event in events], scores[ids], 1e-4)
    values, starts = map(np.array, zip(*settled, strict=True))
    epoch = np.searchsorted(starts, np.arange(len(scores)), "right") - 1
    highest_since = np.maximum.accumulate(values[::-1])[::-1]
    assert set(np.flatnonzero(scores > highest_since[epoch] * (1 + 1e-4))) <= set(ids)
    last_seen = {}
    for event in events:
        assert event["score"] > event["threshold"] in values[epoch[event["id"]] :], event
        assert event["id"] > last_seen.get(event["asset"], -1), "out of order"
        last_seen[event["asset"]] = event["id"]


def stored_as_often_as_sent(copies, unknown):
    """With no key, a record is stored once, and at most once more for each unknown outcome."""
    for record, attempts in unknown.items():
        assert 1 <= copies[record] <= 1 + attempts, f"{record} has {copies[record]} events"


def incidents_are_whole(entries, still_open):
    """Each opens once and closes at most once, before its asset's next one of that kind opens."""
    states, current = defaultdict(list), {}
    for entry in entries:
        states[entry["incident_id"]].append(entry["state"])
        place = entry["asset"], entry["kind"]
        assert current.setdefault(place, entry["incident_id"]) == entry["incident_id"], entry
        if entry["state"] == "closed":
            del current[place]
    for incident, own in states.items():
        assert re.fullmatch("opened( realarmed)*( closed)?", " ".join(own)), (incident, own)
    assert len(current) == still_open


def incidents_cover_streaks(entries, events, assets):
    """No incident is missing: each streak of flagged records that should open one lies in one."""
    spans = defaultdict(list)  # of record ids, by asset
    for entry in entries:
        if entry["kind"] == "anomaly" and entry["state"] == "opened":
            spans[entry["asset"]].append([entry["id"], math.inf])
        elif entry["kind"] == "anomaly" and entry["state"] == "closed":
            spans[entry["asset"]][-1][1] = entry["id"]
    flagged, streak = {event["id"] for event in events}, range(Rules().on_delay)
    for event in events:
        if all(event["id"] - back * assets in flagged for back in streak):
            assert any(a <= event["id"] < b for a, b in spans[event["asset"]]), event
