"""No record that waits for others is dropped without a sign. Arrivals are given, so none waits."""

import json

import pytest

from latentwatch.incidents.types import Rules
from latentwatch.model.model import Model
from latentwatch_service.detector.detector import LoadedSettings
from latentwatch_service.monitoring.metrics import Metrics
from latentwatch_service.storage.settings import Settings
from latentwatch_service.worker import checkpoint
from latentwatch_service.worker.pipeline import PartitionPipeline
from latentwatch_service.worker.step import Step
from tests.records import HEALTHY, SENSORS
from tests.rig import PUMPS

NOW = 1_800_000_000


class Stream:
    """A worker's steps, each restored from the checkpoints of those before."""

    def __init__(self, model, **rules):
        settings = Settings(model=model.id, given=model.id, rules=Rules(**rules))
        self._loaded, self._chunks, self._metrics = (
            LoadedSettings.of(settings, model),
            [],
            Metrics(""),
        )
        self.letters, self.problems, self.scored, self.late = [], set(), 0, 0

    def send(self, second, records):
        """With no records, it is a tick."""
        checkpointer = checkpoint.Checkpointer(PartitionPipeline(self._loaded))
        for chunk in self._chunks:
            checkpointer.load(checkpoint.decode(chunk))
        checkpointer.finish_loading()
        entry = b"%d-0" % (1000 * (NOW + second)), [b"body", json.dumps(records).encode()]
        done = Step(checkpointer, 0, self._metrics).run([entry] if records else [], NOW + second)
        output = done.output
        self._chunks = output.checkpoint if output.is_snapshot else self._chunks + output.checkpoint
        self.letters += [json.loads(json.loads(x)["original"]) for x in output.dead_letters]
        self.problems |= {kind.name for kind, *_ in done.problems}
        self.scored, self.late = self.scored + output.scored, self.late + output.late


def tags(second, sensors=SENSORS, asset="a"):
    return [{"asset": asset, "time": NOW + second, name: HEALTHY[name]} for name in sensors]


def rows(first, last):
    return [tag for second in range(first, last) for tag in tags(second)]


@pytest.mark.parametrize("shift", [3600, -3600])
@pytest.mark.parametrize("then", [[], tags(5)], ids=["a tick", "a record"])
def test_a_partial_stray_that_stays_alone_becomes_one_dead_letter(model, shift, then):
    stream, stray = Stream(model), tags(shift, ["flow"])
    stream.send(5, rows(0, 5) + stray)
    stream.send(30, [])
    assert stream.letters == []
    stream.send(70, then)
    assert (stream.letters, stream.late, stream.problems) == (stray, 1, {"dead_letters"})
    stream.send(500, [])
    assert stream.letters == stray


@pytest.mark.parametrize("leap", [3600, -3600])
def test_tags_resume_after_a_leap_in_time_even_if_the_first_has_been_given_up(model, leap):
    stream, first = Stream(model), tags(leap, SENSORS[:1])
    stream.send(5, rows(0, 5) + first)
    stream.send(70, [])
    stream.send(80, rows(leap + 1, leap + 5))
    assert (stream.letters, stream.scored) == (first, 9)


def test_changes_that_come_far_apart_after_a_pause_are_all_scored(model):
    stream = Stream(model)
    stream.send(5, rows(0, 5) + [tags(second, ["flow"])[0] for second in (20, 200, 201)])
    stream.send(500, [])
    assert (stream.letters, stream.scored) == ([], 8)


def test_an_eviction_ends_what_waits():
    model = Model.load(PUMPS, "cpu")
    model.aligner.max_assets = 3
    stream, stray = Stream(model, silent_seconds=1), tags(3600, ["flow"])
    stream.send(5, [*rows(0, 5), *tags(5, ["flow"]), *stray])
    stream.send(5, tags(5, asset="b") + tags(5, ["flow"], "unscored"))
    stream.send(6.5, tags(6, asset="c") + tags(6, asset="d"))
    assert stream.letters == [*stray, *tags(5, ["flow"], "unscored")]
    assert (stream.scored, stream.problems) == (9, {"dead_letters", "assets_evicted"})


@pytest.mark.parametrize(
    ("lagging", "problems"),
    [(range(300), {"times_out_of_order"}), (range(0, 300, 40), set()), (range(50, 60), set())],
    ids=["always", "now and then", "for a moment"],
)
def test_tags_that_come_after_their_row_are_a_problem_only_if_they_keep_coming(
    model, lagging, problems
):
    stream, records = Stream(model), rows(-5, 0)
    for second in range(300):
        records += tags(second, SENSORS[1:]) + tags(second, SENSORS[:1]) * (second not in lagging)
        records += tags(second - 2, SENSORS[:1]) * (second - 2 in lagging)
    stream.send(300, records)
    assert (stream.late > 5, stream.problems) == (True, problems)
