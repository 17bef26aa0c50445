"""Collect a file's incidents, and sum them up."""

from itertools import chain

import msgspec
import numpy as np
import polars as pl

from latentwatch.batch import Floats
from latentwatch.feeds.aligned import Aligned
from latentwatch.feeds.types import FAR
from latentwatch.formats.timestamps import FIRST_UNIX_TIME
from latentwatch.incidents.tracker import Tracker
from latentwatch.incidents.types import Incident

_SCHEMA = {
    **dict.fromkeys(
        ("incident_id", "state", "kind", "asset", "sensors", "time", "started"), pl.String()
    ),
    **dict.fromkeys(("duration_seconds", "peak", "score"), pl.Float64()),
    "records": pl.Int64(),
    "top_sensors": pl.String(),
}


class Backtest:
    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.incidents: list[Incident] = []
        self._rows, self._first, self._last = 0, np.inf, -np.inf
        self._ends = np.zeros(0)  # each asset's latest arrival, by its slot plus one

    def advance_clock(self, rows: Aligned) -> Floats:
        """When rows arrive: at their time or a live neighbour's, or else one a second."""
        is_own = rows.is_live & rows.advances
        seconds = np.where(is_own, rows.seconds, np.nan)
        arrivals = np.arange(self._rows + 1.0, self._rows + 1 + len(seconds))
        if not np.isnan(seconds).all():
            known = pl.Series(seconds, nan_to_null=True)
            arrivals = known.forward_fill().backward_fill().to_numpy()
        elif not np.isnan(rows.seconds).all():
            arrivals = np.full(len(seconds), self._last)
        self._rows += len(seconds)
        if len(arrivals):  # an asset's first time counts as live, even if it is a stray
            usual = arrivals[np.abs(arrivals - np.median(arrivals)) < 4 * FAR]
            self._first, self._last = usual.min(initial=self._first), usual.max(initial=self._last)
        if (more := rows.slots.max(initial=-1) + 2 - len(self._ends)) > 0:
            self._ends = np.append(self._ends, np.full(more, -np.inf))
        self._ends[rows.slots[is_own] + 1] = arrivals[is_own]
        return arrivals

    def finish(self) -> tuple[pl.DataFrame, str]:
        """Every entry, and a sentence that sums them up."""
        self.incidents += chain(*self.tracker.end_backfills(np.inf).values())
        self.incidents += self.tracker.silence.report_gaps(self.tracker.episodes, np.inf)
        # The file ends where its assets do. A time that one has since stepped back from was wrong.
        self._last = self._ends[self._ends <= self._last].max(initial=-np.inf)
        self.incidents += self.tracker.open_silent(self._last)
        rows = [
            msgspec.structs.asdict(x)
            | {"sensors": ", ".join(x.sensors)}
            | {"top_sensors": ", ".join(s.name for s in x.top_sensors[:3])}
            for x in self.incidents
        ]
        table = pl.DataFrame(
            {name: [row[name] for row in rows] for name in _SCHEMA}, _SCHEMA, strict=False
        )
        kinds = table.filter(state="opened")["kind"].value_counts(sort=True)
        summary = f"{kinds['count'].sum():,} incidents"
        if len(kinds):
            summary += f" ({', '.join(f'{count:,} {kind}' for kind, count in kinds.rows())})"
        if (span := self._last - self._first) > 0:
            still_open = (own.get("anomaly") for own in self.tracker.episodes.by_asset.values())
            in_alarm = sum(x.ended - x.start for x in still_open if x and x.entries)
            in_alarm += float(
                table.filter(state="closed", kind="anomaly")["duration_seconds"].sum()
            )
            if self._first > FIRST_UNIX_TIME:
                summary += f", or {float(kinds['count'].sum()) * 86_400 / span:,.2f} a day"
            share = in_alarm / span / max(len(self.tracker.history), 1)
            summary += f"; assets were in alarm {share:.2%} of the time"
        if slow := self.tracker.counts["slow"]:
            summary += f". {slow:,} rows are much further apart than the training rows were"
        if unwatched := self.tracker.counts["unwatched"]:
            most = len(self.tracker.history)
            summary += f". {unwatched:,} rows got no incidents: only {most:,} assets are followed"
        return table, summary + "."
