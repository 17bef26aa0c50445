"""Training on 100,000 rows, and scoring a file of 10 million: `python -m benchmarks.large`."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import polars as pl

from benchmarks.workload import plant
from tests.rig import COMMAND


def measure(title, *arguments):
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, usage = os.wait4(subprocess.Popen([*COMMAND, *map(str, arguments)], **quiet).pid, 0)
    assert status == 0
    print(
        f"| {title} | {time.perf_counter() - start:.1f} | {usage.ru_maxrss / 1000:,.0f} |",
        flush=True,
    )


def main():
    def train(sensors):
        (table := plant(100_000, sensors, assets=100)).write_csv(data)
        measure(f"`train`, 100,000 rows of {sensors} sensors", "train", data, "-o", model)
        return table

    print("| Job | Seconds | Peak MB |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        names = "in.csv", "in.parquet", "m.onnx", "out.parquet"
        data, parquet, model, out = (Path(scratch, name) for name in names)
        train(4)
        table = train(52)
        span = table["time"].n_unique()
        parts = [table.lazy().with_columns(pl.col("time") + n * span) for n in range(100)]
        for rows, title in (
            ([table.lazy()] * 10, "1 million rows of 52, CSV, whose time restarts nine times"),
            (parts[:10], "1 million rows of 52, CSV"),
            (parts, "10 million rows of 52, CSV"),
        ):
            with data.open("w") as file:
                for number, part in enumerate(rows):
                    file.write(part.collect().write_csv(include_header=not number))
            measure(f"`score`, {title}", "score", model, data, "-o", out)
        data.unlink()
        pl.concat(parts).sink_parquet(parquet)
        measure("`score`, 10 million rows of 52, Parquet", "score", model, parquet, "-o", out)
        train(500)  # last, for a child's peak is never under that of this process


if __name__ == "__main__":
    main()
