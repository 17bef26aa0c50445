"""Each asset's feed in a `History`, and the shortcut for assets whose records are regular.

Most assets send whole rows in time order, which a feed only has to take note of. Numpy finds those
assets, and takes that note for all of them at once.
"""

import hashlib
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from latentwatch.batch import ABSENT, Batch, Ints, Mask, is_absent
from latentwatch.feeds.aligned import Aligned
from latentwatch.feeds.line import Line
from latentwatch.feeds.merging import Plan
from latentwatch.feeds.ordering import RECENT, Feed
from latentwatch.feeds.types import FAR, Origin
from latentwatch.runs import Runs
from latentwatch.state import History, StateArray, state_key, storable

# For a record of the batch that must wait: its name and, if asked for, its text.
Describe = Callable[[int, bool], tuple[str, str | None]]

_PLAIN, _SETTLED, _UNSETTLED = range(3)  # a feed has no further state; has some; needs it now
_NEWEST, _ARRIVAL, _LAST_ROW, _ADVANCED, _PAUSE, _USUAL, _BEGAN = _CLOCK = range(7)  # of `Line`
_decode = msgspec.msgpack.Decoder(Feed).decode


class FeedStore:
    """While an asset's records are regular, the arrays hold its line. `_rest` holds all else."""

    def __init__(self, sensors: Sequence[str], plan: Plan) -> None:
        self._plan = plan
        key = state_key(sensors)  # it suits any model of them
        self._count = StateArray(f"{key}:timed records", (), int)
        self._clock = StateArray(f"{key}:line", (len(_CLOCK),))
        self._recent = StateArray(f"{key}:fingerprints", (RECENT,), np.uint32)
        self._whole = StateArray(f"{key}:last readings", (len(sensors) + 1,))  # then 1 if known
        self._kind = StateArray(f"{key}:feed kind", (), np.int8)
        self._deadline = StateArray(f"{key}:deadline")
        self._rest = StateArray(f"{key}:feed", (), object)
        self.state = [self._count, self._clock, self._recent, self._whole]
        self.state += [self._kind, self._deadline, self._rest]
        odd = hashlib.shake_128(b"fingerprints").digest(8 * (len(sensors) + 1))
        self._factors = np.frombuffer(odd, "<u8") | np.uint64(1)

    def overdue(self, history: History, now: float) -> list[int]:
        """The slots with a row or a stray whose wait is over."""
        deadlines = history[self._deadline]
        slots: list[int] = np.flatnonzero((deadlines != 0) & (deadlines <= now)).tolist()
        return slots

    def take_regular(self, history: History, sent: Aligned, rows: Ints, in_parts: Mask) -> Mask:
        """Take note of the regular rows, of those sorted by slot. Returns which they are."""
        if not len(rows):
            return np.zeros(0, bool)
        runs = Runs(sent.slots[rows])
        is_regular = self._are_regular(history, sent, rows, runs, in_parts)
        if is_regular.all():
            self._take_note(history, sent, rows, runs)
        elif len(rows := rows[is_regular]):
            self._take_note(history, sent, rows, Runs(sent.slots[rows]))
        return is_regular

    def _are_regular(
        self, history: History, sent: Aligned, rows: Ints, runs: Runs, in_parts: Mask
    ) -> Mask:
        """For each row, whether all of its asset's simply follow each other."""
        rate, seconds = self._plan.rate, sent.seconds[rows]
        kinds, untimed = history[self._kind][runs.slots], np.isnan(seconds)
        follows = untimed
        if not untimed.all():
            intervals = np.diff(seconds, prepend=np.nan)
            intervals[runs.firsts] = (
                seconds[runs.firsts] - history[self._clock][runs.slots, _NEWEST]
            )
            follows = (intervals > 0) & (intervals >= rate.shortest) & (intervals <= rate.max_gap)
            follows[runs.firsts] |= history[self._count][runs.slots] == 0
            if not follows.all():  # a pause counts if the next record confirms it
                is_confirmed = np.roll(follows & ~runs.is_first, -1) & (kinds == _PLAIN)[runs.run]
                follows |= is_confirmed & (intervals > rate.max_gap) & (intervals < FAR)
            follows = np.where(
                np.logical_and.reduceat(untimed, runs.firsts)[runs.run], True, follows & ~untimed
            )
        are_regular = np.logical_and.reduceat(follows & ~in_parts[rows], runs.firsts)
        by_row: Mask = (are_regular & (kinds != _UNSETTLED))[runs.run]
        return by_row

    def _take_note(self, history: History, sent: Aligned, rows: Ints, runs: Runs) -> None:
        """Leave the state that `Feed.add` would."""
        slots, whole = sent.slots, history[self._whole]
        latest = sent.batch.values[rows[runs.lasts]]
        if not sent.batch.is_complete and len(settings := self._plan.settings):
            values = sent.batch.values[np.ix_(rows, settings)]
            given = np.where(is_absent(values), -1, np.arange(len(rows))[:, None])
            given = np.maximum.reduceat(given, runs.firsts)
            before = np.where(whole[runs.slots, -1:], whole[np.ix_(runs.slots, settings)], ABSENT)
            latest[:, settings] = np.where(given < 0, before, np.take_along_axis(values, given, 0))
        whole[runs.slots, :-1], whole[runs.slots, -1] = latest, 1
        if (untimed := np.isnan(sent.seconds[rows])).any():
            if not len(rows := rows[~untimed]):
                return
            runs = Runs(slots[rows])
        seconds, clock, counts = sent.seconds[rows], history[self._clock], history[self._count]
        numbers = np.arange(len(rows)) + (counts[runs.slots] - runs.firsts)[runs.run]
        intervals = seconds - runs.advance_last(seconds, clock[:, _NEWEST])
        begins = (numbers == 0) | (intervals > self._plan.rate.max_gap)
        clock[slots[rows[begins]], _BEGAN] = seconds[begins]
        pauses = seconds - runs.advance_last(seconds, clock[:, _ADVANCED])
        pauses[(numbers == 0) | np.isnan(pauses)] = 0
        usual = np.minimum(pauses, runs.advance_last(pauses, clock[:, _PAUSE]))
        sent.steps[rows] = self._plan.rate.steps(usual)
        lasts = rows[runs.lasts]
        clock[runs.slots, _LAST_ROW] = sent.seconds[lasts]
        clock[runs.slots, _ARRIVAL] = sent.arrivals[lasts]
        clock[runs.slots, _USUAL] = usual[runs.lasts]
        counts[runs.slots] = numbers[runs.lasts] + 1
        new = np.flatnonzero(runs.lasts[runs.run] - np.arange(len(rows)) < RECENT)
        fingerprints = self.fingerprints(sent, rows[new])
        history[self._recent][slots[rows[new]], numbers[new] % RECENT] = fingerprints

    def fingerprints(self, sent: Aligned, rows: Ints) -> np.typing.NDArray[np.uint32]:
        """A hash of each record's time and readings."""
        halves = sent.batch.values.take(rows, axis=0).view(np.uint64)
        times = sent.seconds[rows].view(np.uint64)
        halves ^= halves >> np.uint64(32)  # round numbers differ only in their high bits
        mixed = halves @ self._factors[1:] + (times ^ times >> np.uint64(32)) * self._factors[0]
        hashes: np.typing.NDArray[np.uint32] = (mixed >> np.uint64(32)).astype(np.uint32)
        return hashes

    def load(self, history: History, slot: int) -> Feed:
        rest = history[self._rest][slot]
        feed: Feed = _decode(rest) if isinstance(rest, msgspec.Raw) else rest or Feed([Line()])
        if history[self._kind][slot] != _UNSETTLED:
            feed.count, whole = history[self._count].item(slot), history[self._whole][slot]
            feed.recent = history[self._recent][slot].tolist()
            feed.lines[0] = Line(*(history[self._clock][slot].tolist() if feed.count else ()))
            feed.lines[0].whole = whole[:-1].tobytes() if whole[-1] else b""
        return feed

    def save(
        self, history: History, slot: int, feed: Feed, batch: Batch, describe: Describe | None
    ) -> None:
        for record, may_be_rejected in feed.waiting(self._plan):
            name, text = describe(record.index, may_be_rejected) if describe else ("", None)
            meta = {role: storable(cells[record.index]) for role, cells in batch.meta.items()}
            record.index, record.origin = -1, Origin(meta, name, text)
        for line in feed.lines:
            if line.merger:
                line.merger.members = []
        line, kind = feed.lines[0], _UNSETTLED
        history[self._deadline][slot] = deadline = feed.deadline(self._plan)
        if not (feed.leader or feed.current or line.merger or line.trial or 0 < deadline < np.inf):
            kind = _SETTLED if feed.strays or len(feed.lines) > 1 else _PLAIN
            history[self._count][slot], history[self._recent][slot] = feed.count, feed.recent
            history[self._clock][slot] = msgspec.structs.astuple(line)[: len(_CLOCK)]
            if line.whole:
                history[self._whole][slot] = np.append(np.frombuffer(line.whole), 1)
            feed.lines[0], feed.recent = Line(), []
        history[self._kind][slot], history[self._rest][slot] = kind, 0 if kind == _PLAIN else feed
