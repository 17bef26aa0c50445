"""The incidents that healthy data and one planted fault give, in each way of delivering them.

python -m benchmarks.feeds --data FOLDER
"""

import argparse
import logging
import time
from pathlib import Path

import numpy as np
import polars as pl

from latentwatch.formats.timestamps import to_seconds
from latentwatch_training import train
from tests.deliveries import DELIVERIES, in_seconds, incidents

SEEDS = 5  # of the deliveries
FAULT_ROWS, FAULT_SPREADS = 200, 10
CASES = {  # the healthy test rows, and the sensor and first row of the fault
    "bearings_1": (pl.col("anomaly") == 0, "Bearing 2-A", 100),
    "air_handler": (
        (pl.col("anomaly") == 0) & (pl.col("time").dt.year() == 2009),
        "AHU: Supply Air Duct Static Pressure",
        600,
    ),
}


def alarms(model, table, deliver, seed):
    records = deliver(table, model.manifest.period, np.random.default_rng(seed))
    start = time.perf_counter()
    entries = incidents(model, records)
    return [x for x in entries if x.state == "opened"], len(records) / (time.perf_counter() - start)


def span(counts):
    return f"{min(counts)}" if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"


def case(path, is_healthy, sensor, first):
    """For each delivery: the healthy data's incidents, those during the fault, and the speed."""
    table = pl.read_parquet(path)
    training = table.filter(run="train").drop("run", "anomaly")
    model = train(training)
    healthy = in_seconds(table.filter(is_healthy, run="test").drop("run", "anomaly"))
    during = pl.int_range(pl.len()).is_between(first, first + FAULT_ROWS)
    faulty = healthy.with_columns(pl.col(sensor) + FAULT_SPREADS * training[sensor].std() * during)
    start, end = healthy["time"][first] - model.manifest.period, healthy["time"][first + FAULT_ROWS]
    for deliver in DELIVERIES.values():
        false, found, blamed, rates = [], [], 0, []
        for seed in range(SEEDS):
            opened, rate = alarms(model, healthy, deliver, seed)
            false.append(len(opened))
            rates.append(rate)
            opened = alarms(model, faulty, deliver, seed)[0]
            own = [
                x
                for x in opened
                if x.kind != "silent" and start <= to_seconds([x.started])[0] <= end
            ]
            found.append(len(own))
            blamed += bool(own) and all(
                x.top_sensors and x.top_sensors[0].name == sensor for x in own
            )
        yield span(false), span(found), f"{blamed} of {SEEDS}", f"{np.median(rates) / 1000:.0f}k"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds machines/")
    data = parser.parse_args().data
    logging.disable(logging.WARNING)
    for name, details in CASES.items():
        print(f"\n| `{name}` | Healthy | In the fault | Right sensor | Records a second |")
        print("|---|--:|--:|--:|--:|")
        results = case(data / "machines" / f"{name}.parquet", *details)
        for way, cells in zip(DELIVERIES, results, strict=True):
            print("|", " | ".join([way, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
