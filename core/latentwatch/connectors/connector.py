"""One running connector: a source delivers to the spool, and a thread forwards from it."""

import hashlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from latentwatch.client.client import Client
from latentwatch.connectors.address import UnreachableError
from latentwatch.connectors.forwarder import Forwarder
from latentwatch.connectors.records import Record
from latentwatch.connectors.report import Count, Report
from latentwatch.connectors.spool import Marks, Spool, SpoolError
from latentwatch.errors import LatentwatchError
from latentwatch.formats.timestamps import to_seconds

DEFAULT_PERIOD = 1.0  # seconds, while the model's is not known
RECONNECT_SECONDS = 0.1, 1.0  # the first pause and the longest
SUMMARY_SECONDS = 3.0, 60.0  # between summaries that have news, and between the others
DRAIN_SECONDS = 3.0  # how long a stop waits for the service


@dataclass(frozen=True)
class Settings:
    budget: int  # bytes of the spool
    heartbeat: float | None = None  # seconds. None: the model's period. 0: no heartbeat.
    renames: Mapping[str, str] = field(default_factory=dict)


def default_name(*identity: object) -> str:
    """The same command gets the same name, and so the same spool and session."""
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


class Connector:
    def __init__(
        self, client: Client, folder: Path, settings: Settings, show: Callable[[str], None]
    ) -> None:
        self.stop = threading.Event()
        self.report = Report(show)
        self.spool = Spool(folder / "spool.sqlite", settings.budget)
        self._settings = settings
        self._forwarder = Forwarder(client, self.spool, self.report, settings.renames)
        self._has_connected = False
        self._pause = RECONNECT_SECONDS[0]
        self._failure: BaseException | None = None
        client.set_patience(0)  # the forwarder retries, and says so

    @property
    def period(self) -> float:
        return self._settings.heartbeat or self._forwarder.period or DEFAULT_PERIOD

    @property
    def has_heartbeat(self) -> bool:
        return self._settings.heartbeat != 0

    def may_read(self, name: str) -> bool:
        return self._forwarder.may_read(name)

    def deliver(self, records: Sequence[Record], marks: Marks) -> None:
        """Store one delivery in time order. When this returns, it is safe to acknowledge."""
        if not (records or marks):
            return
        if len(records) > 1:
            order = np.argsort(to_seconds([record.time for record in records]), kind="stable")
            records = [records[place] for place in order.tolist()]
        self.report.received += sum(len(record.values) for record in records)
        if dropped := self.spool.append(records, marks):
            self.report.count(Count.DROPPED, str(self.spool.path), dropped)

    def connected(self, message: str, exposes_password: bool) -> None:
        self._has_connected, self._pause = True, RECONNECT_SECONDS[0]
        self.report.state("source", message)
        if exposes_password:
            warning = "The password went to a source that was not verified; see --trust."
            self.report.state("password", warning)

    def run(self, read_source: Callable[[], None]) -> None:
        """Call `read_source`, which reads for as long as one connection lasts, until `stop`."""
        self._forwarder.check_service()
        self.report.state("spool", f"The spool is {self.spool.path}.")
        source_ended = threading.Event()
        forwarding = self._start(lambda: self._forwarder.run(source_ended))
        summaries = self._start(self._summarize)
        try:
            self._reconnect(read_source)
        finally:
            self.stop.set()
            source_ended.set()
            summaries.join()
            forwarding.join(DRAIN_SECONDS)
        if self._failure:
            raise self._failure
        self.report.summarize(self._forwarder.sensors, self.spool.waiting())
        if not forwarding.is_alive():
            self.spool.close()

    def _reconnect(self, read_source: Callable[[], None]) -> None:
        """A refusal is final only at first: later it may come from a source that is starting."""
        while not self.stop.is_set():
            try:
                read_source()
            except LatentwatchError as error:
                is_final = not (self._has_connected or isinstance(error, UnreachableError))
                if is_final or isinstance(error, SpoolError):
                    raise
                self.report.state("source", f"Trying again: {error}.", is_problem=True)
            self.stop.wait(self._pause)
            self._pause = min(2 * self._pause, RECONNECT_SECONDS[1])

    def _summarize(self) -> None:
        shown, due = None, 0.0
        while not self.stop.wait(SUMMARY_SECONDS[0]):
            findings = self.report.findings(self._forwarder.sensors)
            if findings != shown or time.monotonic() >= due:
                self.report.summarize(self._forwarder.sensors, self.spool.waiting())
                shown, due = findings, time.monotonic() + SUMMARY_SECONDS[1]

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        """If the thread fails, the connector stops, and `run` raises its error."""

        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._failure = error
                self.stop.set()

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread
