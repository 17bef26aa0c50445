"""The one list of what is wrong with the watching itself. Redis holds it for all replicas."""

import logging
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec

from latentwatch.formats.timestamps import format_time
from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch.streams.scripts import named_call
from latentwatch_service.monitoring.metrics import Metrics
from latentwatch_service.monitoring.remedies import LOCAL, Kind
from latentwatch_service.storage.store import Store

log = logging.getLogger("latentwatch")

CONDITION_SECONDS = 15  # that a condition stays listed after its replica has died
EVENT_SECONDS = 300  # that an event stays listed after it last happened
MAX_TEXT = 500  # characters


class Problem(msgspec.Struct):
    kind: str
    message: str  # what is wrong, and the remedy
    since: str


class _Entry(msgspec.Struct):
    kind: str
    text: str
    since: float
    lifetime: float  # seconds
    count: int = 0  # of an event
    expires: float = 0.0

    def shown(self) -> Problem:
        text = f"{self.count:,} {self.text}" if self.count else self.text
        remedy = Kind[self.kind].value if self.kind in Kind.__members__ else ""
        return Problem(self.kind, f"{text.rstrip('.')}. {remedy}", str(format_time(self.since)))


class Problems:
    """A problem is a *condition*, which lasts until it is resolved, or a counted *event*.

    `subject` tells problems of one kind apart. Only `sync` does I/O; any thread may call the rest.
    """

    def __init__(self, detector: str, store: Store, metrics: Metrics) -> None:
        self._detector, self._store, self._metrics = detector, store, metrics
        self._conditions: dict[str, _Entry] = {}
        self._events: dict[str, _Entry] = {}  # that Redis does not have yet
        self._resolved: set[str] = set()  # likewise
        self._shared: dict[str, _Entry] = {}  # as last read from Redis
        self._logged: set[str] = set()
        self._lock = threading.Lock()
        self.redis_is_failing = False  # so that no record can be stored; not for a mere warning

    def report(self, kind: Kind, text: str, subject: object = "") -> None:
        """Raise a condition, or update its text."""
        key = f"{kind.name}:{subject}"
        with self._lock:
            since = self._conditions[key].since if key in self._conditions else time.time()
            self._conditions[key] = _Entry(kind.name, text[:MAX_TEXT], since, CONDITION_SECONDS)

    def resolve(self, kind: Kind, subject: object = "") -> None:
        key = f"{kind.name}:{subject}"
        with self._lock:
            if self._conditions.pop(key, None) and kind not in LOCAL:
                self._resolved.add(key)

    def replace(self, kind: Kind, texts: dict[Any, str]) -> None:
        """Make these, by subject, the only conditions of a kind that this replica reports."""
        for key in list(self._conditions):
            name, _, subject = key.partition(":")
            if name == kind.name and subject not in map(str, texts):
                self.resolve(kind, subject)
        for subject, text in texts.items():
            self.report(kind, text, subject)

    def count(self, kind: Kind, count: int, text: str, subject: object = "") -> None:
        """Count an event. The message is the running total and then the newest `text`."""
        if count > 0:
            self._metrics.count_problem(kind.name, count)
            entry = _Entry(kind.name, text[:MAX_TEXT], time.time(), EVENT_SECONDS, count)
            self._add_events({f"{kind.name}:{subject}": entry})

    async def sync(self) -> None:
        """Write this replica's changes to Redis and read the others', as far as Redis allows."""
        store = self._store
        with self._lock:
            events, self._events, resolved, self._resolved = self._events, {}, self._resolved, set()
            entries = {k: x for k, x in self._conditions.items() if Kind[x.kind] not in LOCAL}
        keys = store.keys.named("problems")
        try:
            if entries or events or resolved:
                call = named_call(keys, entries=entries | events, resolved=resolved)
                await store.run("report", call)
                events, resolved = {}, set()
        except REDIS_ERRORS:
            pass  # the health check names the cause
        finally:
            self._add_events(events, are_older=True)
            self._resolved |= resolved
        with suppress(*REDIS_ERRORS):
            pairs = await store.run("problems", named_call(keys))
            entries_read = (msgspec.json.decode(x, type=_Entry) for x in pairs[1::2])
            self._shared = dict(zip(map(bytes.decode, pairs[::2]), entries_read, strict=True))

    def current(self) -> list[Problem]:
        """The problems as of the last `sync`, oldest first. Each is logged as it comes and goes."""
        with self._lock:
            shared = {key: x for key, x in self._shared.items() if key not in self._resolved}
            entries = self._events | self._conditions | shared
        for key in entries.keys() - self._logged:
            problem = entries[key].shown()
            log.warning("%s: problem %s: %s", self._detector, problem.kind, problem.message)
        for key in self._logged - entries.keys():
            log.info("%s: problem %s has cleared", self._detector, key.partition(":")[0])
        self._logged = set(entries)
        return [entry.shown() for entry in sorted(entries.values(), key=lambda x: x.since)]

    def _add_events(self, events: dict[str, _Entry], are_older: bool = False) -> None:
        with self._lock:
            for key, entry in events.items():
                if known := self._events.get(key):
                    known.count += entry.count
                    known.since = min(known.since, entry.since)
                    known.text = known.text if are_older else entry.text
                else:
                    self._events[key] = entry
