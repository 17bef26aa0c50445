"""Every interface at 4, 52 and 500 sensors, to find the worst gap. Figures are records a second.

python -m benchmarks.interfaces [--models FOLDER]    Needs wrk.
"""

import argparse
import logging
import tempfile
from collections import defaultdict
from pathlib import Path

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


def offline(path, table, folder):
    model, one = (
        Model.load(path, "cpu"),
        table.select(Model.load(path, "cpu").sensors)[:1].to_numpy(),
    )
    yield (
        "`Model.score`, one row",
        200 / rates.best_of(lambda: [model.score(one) for _ in range(200)]),
    )
    yield "`Model.score`, a large frame", len(table) / rates.best_of(lambda: model.score(table), 1)
    for suffix, write in ((".csv", table.write_csv), (".parquet", table.write_parquet)):
        write(data := folder / f"in{suffix}")
        command = "score", path, data, "-o", folder / f"out{suffix}"
        yield (
            f"`score`, a large `{suffix}`",
            len(table) / rates.best_of(lambda c=command: run(*c, check=True), 1),
        )


def online(path, table):
    sensors = len(Model.load(path, "cpu").sensors)
    part, records = table[:1000], 1000 * max(4, 2500 // sensors)
    with rates.served(path) as service:
        for form, encode in BODIES.items():
            yield (
                f"`/v1/score`, {form}",
                rates.scoring(service.url, service.model, part, encode(part), 4, 1, 1)[0],
            )
        yield (
            "`/v1/score`, one record",
            rates.scoring(service.url, service.model, part[:1], as_json(part[:1]), 64, 1, 1)[0],
        )
        yield "`/v1/records`, JSON", rates.ingest(service, table[:16_000], as_json, 4, 1, 1)
        yield "`/v1/records`, one record", rates.ingest(service, table[:16], as_json, 64, 1, 1)
        for form in ("JSON", "pairs"):
            yield f"XADD, {form}", rates.drain(service, part, form, records // 2000 * 1000, 1)
        many = table[: 5 * records]
        for title, threshold in (
            ("`Client.send`, a frame", service.model.threshold),
            ("the same, all flagged", 0),
        ):
            service.client.set_threshold(threshold)
            many = many if threshold else many[:20_000]
            yield (
                title,
                len(many)
                / rates.best_of(lambda m=many: (service.client.send(m), service.drained()), 1),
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
