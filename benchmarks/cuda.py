"""The CPU, a plain `session.run` on CUDA, and the bound path: `python -m benchmarks.cuda`.

`--device cpu` tries the benchmark itself on a machine with no GPU.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import rates, workload
from latentwatch import Model
from latentwatch.model.cuda import BoundSession

OUTPUTS = ["reconstruction_error"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--models", type=Path, help="a folder that keeps the trained models")
    options = parser.parse_args()
    print("| Sensors | Batch | CPU | Plain | Bound |\n|--:|--:|--:|--:|--:|")
    for sensors in (4, 52, 500):
        with tempfile.TemporaryDirectory() as scratch:
            path = workload.trained(options.models or Path(scratch), sensors)
            cpu, other = Model.load(path, "cpu"), Model.load(path, options.device)
        bound = BoundSession(other.runtime.session, options.device, other.graph.centre)
        plain = [model.runtime.session.run for model in (cpu, other)]
        for rows in (1, *bound.sizes):
            values = {"values": workload.plant(rows, sensors).to_numpy(order="c")}
            np.testing.assert_allclose(bound.run(OUTPUTS, values), plain[0](OUTPUTS, values), 1e-4)
            times = [rates.best_of(partial(run, OUTPUTS, values), 5) for run in (*plain, bound.run)]
            cells = (f"{rows / x:,.0f}/s, {1000 * x:.3f} ms" for x in times)
            print(f"| {sensors} | {rows:,} | {' | '.join(cells)} |")
        print(f"| {sensors} | wins from {bound.break_even_rows(plain[0], OUTPUTS):,} | | | |")


if __name__ == "__main__":
    main()
