"""Deliver the incidents stream to a target, at least once.

It follows the stream with a cursor of its own. A consumer group would hold up scoring.

Entries go one at a time, in order. When the oldest fails, a few later ones probe the receiver.
If they fail too, the receiver is down, and all wait in the stream. If one gets through, those
that failed are set aside and retried apart from the rest. An entry holds back the later ones of
its own incident only for its first few tries.
"""

import asyncio
import random
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import msgspec

from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.detector.detector import Detector
from latentwatch_service.outputs.target import Failure, Target, Verdict
from latentwatch_service.storage.deliveries import Progress

GIVE_UP_SECONDS = 86_400
LONGEST_PAUSE = 60.0  # between calls to a receiver that is down
LONGEST_RETRY_PAUSE = 900.0  # between calls for an entry that is set aside
POLL_SECONDS = 0.25
WINDOW = 1000  # entries read ahead of the cursor
MAX_SET_ASIDE = 1000  # entries; the output budget bounds their bytes
PROBES = 8  # in one round
SLOW_SECONDS = 1.0  # a failure that takes longer is not followed by calls that could be spared
OVERLOADS_BEFORE_PROBING = 3
TRIES_IN_ORDER = 3  # after which later entries of the same incident may pass


class _Required(msgspec.Struct):
    incident_id: str
    event_id: str
    state: str


@dataclass(eq=False)
class _Entry:
    id: str
    body: bytes
    incident: dict[str, Any]
    finished: bool = False
    failed_alone: bool = False
    failures: int = 0
    retries: int = 0  # since it was set aside
    retry_at: float = 0.0

    @property
    def incident_id(self) -> str:
        return str(self.incident.get("incident_id", ""))

    @property
    def holds_back(self) -> set[str]:
        """The incident whose later entries must wait for this one, if any."""
        return {self.incident_id} if self.failures < TRIES_IN_ORDER else set()

    @property
    def written(self) -> float:
        return int(self.id.partition("-")[0]) / 1000

    @property
    def expired(self) -> bool:
        return time.time() > self.written + GIVE_UP_SECONDS


@dataclass
class _Outage:
    """The failures since an entry of the window last got through."""

    failures: int = 0  # of the oldest entry
    retry_at: float = 0.0
    probed: dict[_Entry, float] = field(default_factory=dict)  # and when each last failed
    rounds: int = 0  # of probes
    probe_at: float = 0.0


class Delivery:
    def __init__(self, target: Target, detector: Detector) -> None:
        self._target, self._detector = target, detector
        self._progress = Progress(detector.store, target.name)
        self._window: deque[_Entry] = deque()
        self._set_aside: list[_Entry] = []
        self._outage = _Outage()
        self._quiet_until = 0.0
        self._cause = "an earlier call failed"
        self._running = True  # redis-py can swallow a cancellation, so the loops also check this

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            await self._load()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._retry())
                tasks.create_task(self._save_and_report())
                try:
                    await self._follow()
                finally:
                    self._running = False
        finally:
            self._detector.problems.resolve(self._target.failing)
            with suppress(*REDIS_ERRORS):
                await self._progress.save()

    async def _load(self) -> None:
        while True:
            try:
                self._set_aside = [self._decode(*pair) for pair in await self._progress.load()]
                return
            except REDIS_ERRORS as error:
                self._report(f"its cursor cannot be read from Redis ({type(error).__name__})")
                await asyncio.sleep(POLL_SECONDS)

    async def _follow(self) -> None:
        while True:
            if not self._window or self._outage.failures:
                await self._read()
            busy = self._window and not self._crowded and await self._advance(self._window[0])
            await asyncio.sleep(0 if busy else POLL_SECONDS)

    async def _advance(self, oldest: _Entry) -> bool:
        """Take one step with the oldest entry of the window. False if it has to wait."""
        if oldest.finished:
            self._progress.finish(self._window.popleft().id)
        elif oldest.failed_alone or oldest.incident_id in self._incidents_held_back():
            self._set_aside.append(self._window.popleft())
            self._progress.set_aside(oldest.id, oldest.body)
        elif self._is_due():
            await self._deliver(oldest)
        else:
            return False
        return True

    def _is_due(self) -> bool:
        """A new entry brings the oldest one's retry forward, so that it need not overtake it."""
        now, outage = time.monotonic(), self._outage
        return self._may_call and (
            now >= outage.retry_at or (now >= outage.probe_at and bool(self._probes()))
        )

    async def _deliver(self, oldest: _Entry) -> None:
        outage, started = self._outage, time.monotonic()
        failure = await self._send(oldest)
        was_slow = time.monotonic() - started > SLOW_SECONDS
        if not failure:
            self._outage = _Outage()
            return
        outage.failures += 1
        is_refused = failure.verdict is Verdict.refused
        is_suspect = is_refused or (
            failure.verdict is Verdict.overloaded and outage.failures >= OVERLOADS_BEFORE_PROBING
        )
        if is_suspect and await self._probe():
            self._outage = _Outage()
            # One more call shows whether the receiver has only just come back.
            if was_slow or not is_refused or await self._send(oldest):
                retry_at = _after_backoff(1, LONGEST_RETRY_PAUSE)
                for entry in (oldest, *outage.probed):
                    entry.failed_alone, entry.retry_at = True, retry_at
        elif is_refused and oldest.expired and (not outage.probed or self._is_blocked()):
            self._give_up(oldest, "were given up after a day")
            self._outage = _Outage()
        else:
            outage.retry_at = _after_backoff(outage.failures, LONGEST_PAUSE)
            if not is_refused:
                self._quiet_until = max(self._quiet_until, outage.retry_at)

    async def _probe(self) -> bool:
        """Whether a later entry gets through."""
        await self._read()
        outage, started = self._outage, time.monotonic()
        probes = self._probes()
        # With none left, one goes again: the receiver may be back, and refuse only the oldest.
        for entry in probes or sorted(outage.probed, key=outage.probed.__getitem__)[:1]:
            failure = await self._send(entry)
            if not failure:
                return True
            if failure.verdict is not Verdict.unavailable:
                outage.probed[entry] = time.monotonic()
            if not self._may_call or time.monotonic() - started > SLOW_SECONDS:
                break
        if probes:
            outage.rounds += 1
            outage.probe_at = _after_backoff(outage.rounds, LONGEST_PAUSE)
        return False

    def _probes(self) -> list[_Entry]:
        """The next entries that this outage has not tried, and that no earlier one holds back."""
        held = self._incidents_held_back() | self._window[0].holds_back
        probes = []
        for entry in islice(self._window, 1, None):
            if not entry.finished and entry.incident_id not in held:
                held |= entry.holds_back
                if entry not in self._outage.probed:
                    probes.append(entry)
        return probes[:PROBES]

    def _is_blocked(self) -> bool:
        """Whether the window is full of entries that have failed, and so hides all later ones."""
        return len(self._window) >= WINDOW and not self._probes()

    async def _retry(self) -> None:
        while self._running:
            entry = self._next_retry() if self._may_call else None
            if not entry:
                await asyncio.sleep(POLL_SECONDS)
                continue
            failure = await self._send(entry)
            if failure and failure.verdict in (Verdict.refused, Verdict.overloaded):
                if entry.expired:
                    self._give_up(entry, "were given up after a day")
                elif self._crowded and entry is self._set_aside[0]:
                    self._give_up(entry, "were given up because too many wait for a retry")
            if entry.finished:
                self._set_aside.remove(entry)
                self._progress.finish(entry.id)
                continue
            entry.retries += 1
            entry.retry_at = _after_backoff(entry.retries + 1, LONGEST_RETRY_PAUSE)
            if failure and failure.verdict is not Verdict.refused:
                await asyncio.sleep(_backoff(entry.retries, LONGEST_PAUSE))

    def _next_retry(self) -> _Entry | None:
        if self._crowded:
            return self._set_aside[0]  # its last try
        now, held = time.monotonic(), set[str]()
        for entry in self._set_aside:
            if entry.retry_at <= now and entry.incident_id not in held:
                return entry
            held |= entry.holds_back
        return None

    async def _save_and_report(self) -> None:
        while self._running:
            if failure := self._target.gone:
                self._report(f"{failure.cause}, so nothing is sent until the service restarts")
            elif self._outage.failures:
                self._report(self._cause)
            elif self._set_aside:
                self._report(f"{self._cause}, and {len(self._set_aside):,} entries await a retry")
            else:
                self._detector.problems.resolve(self._target.failing)
            with suppress(*REDIS_ERRORS):  # the watchdog reports it
                # Entries that wait need the cursor back, if Redis has lost it.
                await self._progress.save(even_unchanged=bool(self._window))
            await asyncio.sleep(POLL_SECONDS)

    async def _read(self) -> None:
        if room := WINDOW - len(self._window):
            with suppress(*REDIS_ERRORS):
                self._window += [self._decode(*pair) for pair in await self._progress.read(room)]

    def _decode(self, entry_id: str, body: bytes) -> _Entry:
        entry = _Entry(entry_id, body, {})
        try:
            msgspec.json.decode(body, type=_Required)
            entry.incident = msgspec.json.decode(body)
        except (ValueError, RecursionError, msgspec.DecodeError):
            self._give_up(entry, "were skipped because they are damaged")
        return entry

    async def _send(self, entry: _Entry) -> Failure | None:
        if entry.finished:
            return None
        incident = entry.incident | {"detector": self._detector.name}
        failure = await self._target.send(incident, entry.written)
        if failure:
            self._cause = failure.cause
            entry.failures += failure.verdict is not Verdict.unavailable
            if failure.verdict is not Verdict.refused:
                pause = max(failure.wait, _backoff(1, LONGEST_PAUSE))
                self._quiet_until = max(self._quiet_until, time.monotonic() + pause)
        entry.finished = not failure
        return failure

    def _give_up(self, entry: _Entry, why: str) -> None:
        entry.finished = True
        text = f"incident entries for the {self._target.name} {why}; the last is {entry.id}"
        self._detector.problems.count(self._target.dropped, 1, text)

    def _report(self, cause: str) -> None:
        text = f"Delivery to the {self._target.name} fails: {cause}"
        self._detector.problems.report(self._target.failing, text)

    def _incidents_held_back(self) -> set[str]:
        return set().union(*(entry.holds_back for entry in self._set_aside))

    @property
    def _may_call(self) -> bool:
        return not self._target.gone and time.monotonic() >= self._quiet_until

    @property
    def _crowded(self) -> bool:
        size = sum(len(entry.body) for entry in self._set_aside)
        return len(self._set_aside) > MAX_SET_ASIDE or size > self._detector.store.output_budget


def _backoff(failures: int, longest: float) -> float:
    """Seconds that double with each failure, with jitter."""
    return min(2.0 ** min(failures - 1, 20), longest) * random.uniform(0.75, 1.0)


def _after_backoff(failures: int, longest: float) -> float:
    return time.monotonic() + _backoff(failures, longest)
