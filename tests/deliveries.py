"""The ways in which a plant may deliver one asset's rows. An empty cell is not sent."""

from functools import partial

import numpy as np
import polars as pl

from latentwatch.batch import Batch
from latentwatch.feeds.feeds import Delivery
from latentwatch.formats.frame import to_batch
from latentwatch.formats.local_time import Times
from latentwatch.incidents.backtest import Backtest
from latentwatch.incidents.tracker import Tracker
from latentwatch.incidents.types import Rules
from latentwatch.pipeline import Pipeline

YEAR = 365.25 * 86_400


def in_seconds(table):
    """With Unix times, and every sensor as floats."""
    table = table.with_columns(pl.col("time").dt.epoch("us") / 1e6)
    return table.cast({name: pl.Float64 for name in table.columns if name != "asset"})


def _split(table):
    return table["time"].to_numpy(), table.drop("time", "asset", strict=False).to_numpy()


def _joined(table, times, values):
    sensors = table.drop("time", "asset", strict=False).columns
    records = pl.DataFrame(values, sensors, nan_to_null=True).with_columns(time=times)
    return records.with_columns(asset=pl.lit(table["asset"][0])) if "asset" in table else records


def whole(table, period, random):
    return table


def tag_by_tag(table, period, random, jitter=0.2):
    """Each reading is stamped up to `jitter` periods early or late, and sent in that order."""
    times, values = _split(table)
    rows, width = values.shape
    singles = np.where(np.eye(width, dtype=bool), values[:, None], np.nan).reshape(-1, width)
    stamps = times.repeat(width) + period * random.uniform(-jitter, jitter, rows * width)
    return _joined(table, stamps, singles).sort("time")


def by_exception(table, period, random, deadband=0.01, of_range=False):
    """A reading is sent when it has moved by a share of the last one sent, or of its range."""
    times, values = _split(table)
    sent, last, spans = np.full_like(values, np.nan), values[0].copy(), np.ptp(values, axis=0)
    sent[0] = last
    for row in range(1, len(values)):
        moved = np.abs(values[row] - last) > deadband * (spans if of_range else np.abs(last))
        sent[row, moved] = last[moved] = values[row, moved]
    return _joined(table, times, sent).filter(~np.isnan(sent).all(axis=1))


def faster(table, period, random, factor=5):
    """Polled more often than the values change."""
    offsets = np.tile(np.arange(factor) * period / factor, len(table))
    return (
        table[np.arange(len(table)).repeat(factor)]
        .with_columns(pl.col("time") + offsets)
        .sort("time")
    )


def slower(table, period, random, factor):
    return table.gather_every(factor, int(random.integers(factor)))


def twice(table, period, random):
    return table[np.arange(len(table)).repeat(2)]


def with_backfill(table, period, random, hours=12):
    """The link is down for some hours. Its buffer then drains between the live records."""
    count = min(round(hours * 3600 / period), len(table) // 3)
    start = int(random.integers(10, len(table) - 2 * count))
    buffered = np.arange(start, start + count)
    mixed = np.column_stack([buffered + count, buffered]).ravel()
    return table[
        np.concatenate([np.arange(start), mixed, np.arange(start + 2 * count, len(table))])
    ]


def with_stray_stamps(table, period, random, share=0.02):
    """Some records are stamped 1970 or 2096."""
    strays = np.where(random.random(len(table)) < 0.5, 0, 126 * YEAR)
    is_stray = random.random(len(table)) < share
    return table.with_columns(time=np.where(is_stray, strays, table["time"]))


DELIVERIES = {
    "whole": whole,
    "a tag a message": tag_by_tag,
    "by exception": by_exception,
    "5 times faster": faster,
    **{f"{x} times slower": partial(slower, factor=x) for x in (2, 5, 10)},
    "all twice": twice,
    "with backfill": with_backfill,
    "with 1970 and 2096": with_stray_stamps,
}


def incidents(model, records):
    """The entries that `score --incidents` would give."""
    backtest = Backtest(Tracker(model, model.threshold, Rules()))
    pipeline = Pipeline(
        model, model.threshold, backtest.tracker, arrivals_of=backtest.advance_clock
    )
    batch = to_batch(records, model.manifest, ["asset"])
    nothing = Batch(batch.values[:0], {"asset": []})
    for part, times, now in ((batch, records["time"].to_numpy(), None), (nothing, [], np.inf)):
        verdicts = pipeline.run(part, Times(np.array(times, float)), Delivery(now=now))
        backtest.incidents += verdicts.incidents
    backtest.finish()
    return backtest.incidents
