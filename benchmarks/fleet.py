"""A simulated fleet of the fleet paper's size, with bad vehicles planted in it.

python -m benchmarks.fleet FOLDER
"""

import sys
import time
from pathlib import Path

import numpy as np
import polars as pl

from latentwatch import Model
from latentwatch_training.report.group_ranking import rank_groups
from tests.rig import run

SESSIONS, VEHICLES, DAYS, BAD = 573_064, 3400, 30, 20
PAPER = "--scaling minmax --activation relu --output-activation sigmoid --dropout 0.25 --loss l1"
PAPER += " --hidden 16 --bottleneck 2 --holdout 0.3 --score reconstruction"


def session_log(vehicles, days, bad, seed=0):
    """Vehicles stay online with short drops. A bad one, on half its days, drops for hours."""
    random = np.random.default_rng(seed)
    planted = random.choice(vehicles, bad, replace=False)
    vehicle, day = np.divmod(np.arange(vehicles * days), days)
    count = 1 + random.poisson(4.7, len(day))
    failing = np.isin(vehicle, planted) & (random.random(len(day)) < 0.5)
    first = day * 86_400 + random.uniform(0, 6 * 3600, len(day))
    span = random.uniform(12 * 3600, 18 * 3600, len(day))
    own = np.repeat(np.arange(len(day)), count)
    place = np.arange(len(own)) - np.repeat(np.cumsum(count) - count, count)
    slot = (span / count)[own]
    drop = np.where(
        failing[own], random.uniform(0.2, 0.8, len(own)) * slot, random.exponential(120, len(own))
    )
    start = first[own] + place * slot
    end = start + np.maximum(slot - drop, 1)
    origin = np.datetime64("2026-01-01", "ms")
    table = pl.DataFrame(
        {
            "asset": vehicle[own],
            "start": origin + start.astype(int) * 1000,
            "end": origin + end.astype(int) * 1000,
            "client": vehicle[own] % 12,
        }
    )
    return table, {str(number) for number in planted}


def timed(*arguments):
    start = time.perf_counter()
    result = run(*arguments)
    assert result.returncode == 0, result.stderr
    print(f"{arguments[0]}: {time.perf_counter() - start:.2f} s. {result.stdout.splitlines()[-1]}")


def main(folder):
    log, planted = session_log(VEHICLES, DAYS, BAD)
    assert len(log) >= SESSIONS
    folder.mkdir(exist_ok=True)
    log.head(SESSIONS).write_csv(folder / "log.csv", datetime_format="%F %T")
    days = folder / "days.csv"
    timed("sessions", folder / "log.csv", "--keep", "client", "-o", days)
    for name, options in (("paper", PAPER.split()), ("default", [])):
        model = folder / f"{name}.onnx"
        timed("train", days, "--false-alarm-rate", 0.02, *options, "-o", model)
        timed("score", model, days, "-o", folder / f"{name}-scores.csv")
        timed("score", model, days, "-o", folder / f"{name}-scores.csv", "--report")
        ranked = rank_groups(pl.read_csv(days)["asset"], Model.load(model).score(days).is_anomaly)
        suspects = {group.name for group in ranked if group.is_overrepresented}
        found, others = len(suspects & planted), len(suspects - planted)
        print(f"{name}: {found} of {BAD} singled out, and {others} others")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
