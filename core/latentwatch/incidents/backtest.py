"""Run the incident rules over a scored file."""

import msgspec
import numpy as np
import polars as pl

from latentwatch.formats.timestamps import FIRST_UNIX_TIME
from latentwatch.incidents.tracker import Tracker
from latentwatch.incidents.types import Incident, Rules
from latentwatch.model.model import Model, Scores
from latentwatch.tables.frames import scalars, seconds_in

_SCHEMA = {
    **dict.fromkeys(
        ("incident_id", "state", "kind", "asset", "sensors", "time", "started"), pl.String()
    ),
    **dict.fromkeys(("duration_seconds", "peak", "score"), pl.Float64()),
    "records": pl.Int64(),
    "top_sensors": pl.String(),
}


class Backtest:
    """Rows with no time count one second each."""

    def __init__(self, model: Model, threshold: float, rules: Rules) -> None:
        self._tracker = Tracker(model, threshold, rules)
        self._incidents: list[Incident] = []
        self._rows, self._first, self._last = 0, np.inf, -np.inf

    def add(self, scores: Scores, meta: dict[str, pl.Series]) -> None:
        numbers = np.arange(self._rows + 1.0, self._rows + 1 + len(scores))
        seconds = seconds_in(meta["time"]) if "time" in meta else numbers
        known = pl.Series(seconds, nan_to_null=True)
        seconds = known.forward_fill().backward_fill().fill_null(0).to_numpy()
        self._rows += len(scores)
        self._first, self._last = seconds.min(initial=self._first), seconds.max(initial=self._last)
        if "asset" in meta:
            scores = scores.with_assets(scalars(meta["asset"]))
        self._incidents += self._tracker.update(scores, scores.flagged_sensors(), seconds, seconds)

    def finish(self) -> tuple[pl.DataFrame, str]:
        """Every entry, and a sentence that sums them up."""
        self._incidents += self._tracker.sweep(self._last)
        rows = [
            msgspec.structs.asdict(x)
            | {"sensors": ", ".join(x.sensors)}
            | {"top_sensors": ", ".join(s.name for s in x.top_sensors[:3])}
            for x in self._incidents
        ]
        table = pl.DataFrame(
            {name: [row[name] for row in rows] for name in _SCHEMA}, _SCHEMA, strict=False
        )
        kinds = table.filter(state="opened")["kind"].value_counts(sort=True)
        summary = f"{kinds['count'].sum():,} incidents"
        if len(kinds):
            summary += f" ({', '.join(f'{count:,} {kind}' for kind, count in kinds.rows())})"
        if (span := self._last - self._first) > 0:
            still_open = (own.get("anomaly") for own in self._tracker.episodes.values())
            in_alarm = sum(x.ended - x.started for x in still_open if x and x.entries)
            in_alarm += float(
                table.filter(state="closed", kind="anomaly")["duration_seconds"].sum()
            )
            if self._first > FIRST_UNIX_TIME:
                summary += f", or {float(kinds['count'].sum()) * 86_400 / span:,.2f} a day"
            share = in_alarm / span / max(len(self._tracker.history), 1)
            summary += f"; assets were in alarm {share:.2%} of the time"
        return table, summary + "."
