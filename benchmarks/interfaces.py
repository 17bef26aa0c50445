"""Every interface at 4, 52 and 500 sensors, to find the worst gap. Figures are records a second.

python -m benchmarks.interfaces [--models FOLDER]    Needs wrk.
"""

import argparse
import logging
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import polars as pl

from benchmarks import rates, workload
from benchmarks.workload import as_arrow, as_json, plant
from latentwatch import Model
from tests.rig import run

CASES = [(4, "reconstruction", 1), (52, "reconstruction", 1), (500, "reconstruction", 1)]
CASES += [(52, "auto", 1), (52, "auto", 10_000)]
VALUES = 20_000_000  # in a large table
BODIES = {
    "JSON": as_json,
    "JSON Lines": lambda table: table.write_ndjson().encode(),
    "CSV": lambda table: table.write_csv().encode(),
    "Arrow": as_arrow,
}


def per_second(records, action, *arguments, runs=1):
    return records / rates.best_of(lambda: action(*arguments), runs)


def single_readings(table, most):
    """Each sensor on its own, a little later than the one before."""
    if "time" not in table:
        table = table.with_columns(
            asset=pl.lit("unit-0"), time=1_767_225_600 + pl.int_range(pl.len())
        )
    long = table[: most // (table.width - 2)].unpivot(
        index=["asset", "time"], variable_name="sensor"
    )
    lag = pl.col("sensor").rle_id() / table.width / 4
    return long.with_columns(pl.col("time") + lag).sort("time")


def offline(path, table, folder):
    model = Model.load(path, "cpu")
    one = table.select(model.sensors)[:1].to_numpy()
    yield "`Model.score`, one row", per_second(1, model.score, one, runs=500)
    yield "`Model.score`, a large frame", per_second(len(table), model.score, table)
    for suffix, write in ((".csv", table.write_csv), (".parquet", table.write_parquet)):
        write(data := folder / f"in{suffix}")
        command = partial(run, "score", path, data, "-o", folder / f"out{suffix}", check=True)
        yield f"`score`, a large `{suffix}`", per_second(len(table), command)
    (readings := single_readings(table, 2_000_000)).write_csv(data := folder / "long.csv")
    command = partial(run, "score", path, data, "-o", folder / "out.csv", check=True)
    yield "`score`, a long `.csv` with jitter, in readings", per_second(len(readings), command)


def online(path, table):
    def scoring(part, encode, connections=4):
        return rates.scoring(service.url, service.model, part, encode(part), connections, 2, 1)[0]

    def send(part):
        service.client.send(part)
        service.drained()

    def post(bodies):
        for body in bodies:
            service.post("/v1/records", body).raise_for_status()
        assert not service.drained(120)["dead_letters"]

    with rates.served(path) as service:
        part, records = table[:1000], 1000 * max(4, 2500 // len(service.model.sensors))
        for form, encode in BODIES.items():
            yield f"`/v1/score`, {form}", scoring(part, encode)
        yield (
            "`/v1/score`, JSON, a sensor down",
            scoring(part.with_columns(sensor_00=None), as_json),
        )
        yield "`/v1/score`, one record", scoring(part[:1], as_json, 64)
        untimed = table.drop("time", strict=False)  # or what is sent over and over would be repeats
        yield "`/v1/records`, JSON", rates.ingest(service, untimed[:16_000], as_json, 4, 2, 1)
        yield "`/v1/records`, one record", rates.ingest(service, untimed[:16], as_json, 64, 2, 1)
        for form in ("JSON", "pairs"):
            yield f"XADD, {form}", rates.drain(service, untimed[:records], form, records, 1)
        many = table[: min(5 * records, len(table) * 3 // 4)]
        yield "`Client.send`, a frame", per_second(len(many), send, many)
        readings = single_readings(table, 300_000).with_columns(pl.col("asset") + " by tag")
        bodies = [part.write_json() for part in readings.iter_slices(1000)]
        yield "`/v1/records`, single readings", per_second(len(readings), post, bodies)
        service.client.set_threshold(0)
        yield (
            "`Client.send`, a frame, all flagged",
            per_second(len(later := table[len(many) :][:50_000]), send, later),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, help="a folder that keeps the trained models")
    options, results = parser.parse_args(), defaultdict(list)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for sensors, score, assets in CASES:
            path = workload.trained(options.models or Path(scratch), sensors, score)
            table = plant(
                min(VALUES // sensors, 2_000_000), sensors, assets if score == "auto" else None
            )
            for title, rate in (*offline(path, table, Path(scratch)), *online(path, table)):
                results[title].append(f"{rate / 1000:,.{int(rate < 10_000)}f}k")
    headings = [
        f"{n} sensors" if score != "auto" else f"52, `auto`, assets: {assets:,}"
        for n, score, assets in CASES
    ]
    print(f"| Interface | {' | '.join(headings)} |\n|---|{'--:|' * len(CASES)}")
    for title, cells in results.items():
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
