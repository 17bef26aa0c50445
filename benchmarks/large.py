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
    print("| Job, at 52 sensors | Seconds | Peak MB |\n|---|--:|--:|")
    table = plant(100_000, assets=100)
    with tempfile.TemporaryDirectory() as scratch:
        data, model, out = (Path(scratch, name) for name in ("in.csv", "m.onnx", "out.parquet"))
        table.write_csv(data)
        measure("`train`, 100,000 rows", "train", data, "-o", model)
        rows = table.write_csv(include_header=False)
        for more, total in ((9, "1 million"), (90, "10 million")):
            with data.open("a") as file:
                file.writelines([rows] * more)
            measure(f"`score`, {total} rows of CSV", "score", model, data, "-o", out)
        data.unlink()
        pl.concat([table.lazy()] * 100).sink_parquet(data := data.with_suffix(".parquet"))
        measure("`score`, 10 million rows of Parquet", "score", model, data, "-o", out)


if __name__ == "__main__":
    main()
