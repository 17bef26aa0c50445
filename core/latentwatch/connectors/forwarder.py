"""Send the spool's records to the service, in order and once."""

import threading
import time
from collections.abc import Mapping

import msgspec

from latentwatch.client.client import Client
from latentwatch.client.http import RefusedError
from latentwatch.columns import Columns
from latentwatch.connectors.mapping import SensorMapping
from latentwatch.connectors.report import Count, Report
from latentwatch.connectors.spool import Request, Spool, SpoolError
from latentwatch.errors import LatentwatchError

STATUS_SECONDS = 10.0  # between looks at the model, which may be replaced
RETRY_SECONDS = 0.5
GATHER_SECONDS = 0.05  # lets small deliveries share a request
BACKLOG = 1000  # readings from which the next request goes at once

_BAD_BODY = (400, 413, 422)  # sending it again cannot help


class Forwarder:
    def __init__(
        self, client: Client, spool: Spool, report: Report, renames: Mapping[str, str]
    ) -> None:
        self.period: float | None = spool.marks("model").get("period")
        self._client, self._spool, self._report, self._renames = client, spool, report, renames
        self._mapping: SensorMapping | None = None
        self._detector, self._next_status = "", 0.0

    @property
    def sensors(self) -> tuple[str, ...]:
        return self._mapping.columns.sensors if self._mapping else ()

    def check_service(self) -> None:
        """A refusal at the start is a mistake in the options. A service that is away is not."""
        try:
            self._read_status()
        except RefusedError as error:
            if error.status < 500:
                raise
        except LatentwatchError as error:
            self._report_outage(error)

    def may_read(self, name: str) -> bool:
        """False if the model is known, and has no sensor for this name."""
        return not self._mapping or self._mapping.is_sensor(name)

    def run(self, stop: threading.Event) -> None:
        """After `stop`, go on only while the service takes what is left."""
        while not stop.is_set() or self._spool.waiting():
            try:
                self._send_next()
            except SpoolError:
                raise
            except LatentwatchError as error:
                self._report_outage(error)
                self._next_status = 0.0
                if stop.wait(RETRY_SECONDS):
                    return
            else:
                self._report.state("service", f"Sending to the detector {self._detector!r}.")
                if self._spool.waiting() < BACKLOG:
                    stop.wait(GATHER_SECONDS)

    def _send_next(self) -> None:
        if time.monotonic() >= self._next_status:
            self._read_status()
        if self._mapping and self._spool.waiting() and not self._spool.request:
            self._spool.seal(self._mapping.encode)
        if request := self._spool.request:
            self._post(request)
            self._spool.finish_request()

    def _post(self, request: Request) -> None:
        try:
            rejected = self._client.send_body(request.body, request.key).rejected
        except RefusedError as error:
            if error.status not in _BAD_BODY:
                raise
            rejected = dict.fromkeys(range(len(request.sizes)), str(error))
        for reason in rejected.values():
            self._report.count(Count.REJECTED, reason)
        self._report.accepted += sum(request.sizes) - sum(request.sizes[x] for x in rejected)

    def _read_status(self) -> None:
        status = self._client.status()
        try:
            columns = msgspec.convert(status, Columns)
        except msgspec.ValidationError:
            raise LatentwatchError("the reply is not a status; check the service's URL") from None
        if not self._mapping or self._mapping.columns != columns:
            self._mapping = SensorMapping(columns, self._renames, self._report)
        if (period := status.get("period")) != self.period:
            self.period = period
            self._spool.append([], {("model", "period"): period})
        self._next_status = time.monotonic() + STATUS_SECONDS
        self._detector = str(status.get("detector"))

    def _report_outage(self, error: Exception) -> None:
        self._report.state("service", f"Readings wait on disk: {error}.", is_problem=True)
