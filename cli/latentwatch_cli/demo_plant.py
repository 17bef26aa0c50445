"""The demo: train, serve and stream a simulated plant, through the public interfaces."""

import io
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

from latentwatch import simulator
from latentwatch.client.client import Client
from latentwatch.client.http import Json
from latentwatch.errors import LatentwatchError
from latentwatch_cli import terminal
from latentwatch_cli.terminal import out

HISTORY = 3000  # seconds of healthy running to train on
SHIFT = 1000  # seconds of the plant in one round of the demo
STEP = 20  # seconds of the plant in one request
PUMPS = 4
LOWER_RATE = 0.0001


def run_demo(seconds: float, port: int, keep_running: bool) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up on SIGTERM too
    with tempfile.TemporaryDirectory(prefix="latentwatch-demo-") as folder:
        model = Path(folder) / "pumps.onnx"
        _heading(f"1. Train on {HISTORY // 60} minutes of {PUMPS} healthy, simulated pumps")
        _train(model)
        _heading("2. Serve the model")
        with _serving(model, port) as url, Client(url, data_dir=folder) as client:
            out.print(f"The dashboard is at {url}", style="bold")
            if keep_running:
                out.print("Ctrl-C ends the demo.")
            for shift in itertools.count(1) if keep_running else [1]:
                _heading("3. Stream a shift in which three things break")
                events = _stream(client, shift, seconds)
                _heading("4. What was flagged")
                _summarise(client, events, shift)
    out.print("Next, on your own data: latentwatch train history.csv -o model.onnx")


def _heading(text: str) -> None:
    out.print(f"\n{text}", style="bold")


def _train(path: Path) -> None:
    if not find_spec("torch"):
        out.print("The `train` extra is not installed, so this uses the model that was shipped.")
        path.write_bytes((resources.files("latentwatch_models") / "pumps.onnx").read_bytes())
        return
    from latentwatch_training.pipeline import run_training
    from latentwatch_training.recipe import Recipe

    with terminal.progress() as advance:
        model = run_training(simulator.simulate(HISTORY, pumps=PUMPS), Recipe(), advance).model
    model.save(path)
    terminal.show_model(model.manifest)
    out.print("Speed and valve drive all six sensors, so the true size is 2.")


@contextmanager
def _serving(model: Path, port: int) -> Iterator[str]:
    command = ["serve", str(model), "--port", str(port), "--data-dir", str(model.parent)]
    # The demo's records must never reach a Redis that the user's environment names.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LATENTWATCH_")}
    with subprocess.Popen(
        [sys.executable, "-m", "latentwatch_cli", *command],
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
    ) as service:
        assert service.stderr
        try:
            for line in service.stderr:
                out.print(re.sub(r"^\S+ \S+ [A-Z]+ ", "", line.rstrip()), style="dim")
                if listening := re.search(r"Listening on (\S+),", line):
                    relay = (service.stderr, io.StringIO())
                    threading.Thread(target=shutil.copyfileobj, args=relay, daemon=True).start()
                    yield listening[1]
                    return
            raise LatentwatchError("the service did not start; its message is above")
        finally:
            service.terminate()
            service.wait()


def _stream(client: Client, shift: int, seconds: float) -> list[Json]:
    faults = simulator.example_faults(SHIFT)
    plant = simulator.simulate(SHIFT, pumps=PUMPS, faults=faults, seed=shift, start=_start(shift))
    events: list[Json] = []
    for second, records in zip(itertools.count(0, STEP), plant.iter_slices(STEP * PUMPS)):
        for fault in faults:
            if second == fault.start:
                out.print(f"-- {fault.asset} gets a {fault.kind}", style="red")
            if second == fault.stop:
                out.print(f"-- {fault.asset} is repaired", style="green")
        if second == 0.4 * SHIFT and shift == 1:
            old, new = client.threshold(), client.set_threshold(false_alarm_rate=LOWER_RATE)
            out.print(
                f"-- The threshold moves from {old:.3g} to {new:.3g}, for one false alarm in "
                f"{1 / LOWER_RATE:,.0f}, with no restart",
                style="cyan",
            )
        before = client.status()["anomalies"]
        client.send(records)
        time.sleep(seconds * STEP / SHIFT)
        while (status := client.status())["backlog"]:
            time.sleep(0.01)
        if fresh := list(client.events(last=status["anomalies"] - before)):
            more = f"  (+{len(fresh) - 1} more)" * (len(fresh) > 1)
            out.print(terminal.event_line(fresh[-1]) + more)
            events += fresh
    return events


def _start(shift: int) -> datetime:
    return simulator.START + timedelta(seconds=HISTORY + (shift - 1) * SHIFT)


def _summarise(client: Client, events: list[Json], shift: int) -> None:
    faults = simulator.example_faults(SHIFT)
    blamed: dict[simulator.Fault | None, Counter[str]] = defaultdict(Counter)
    for event in events:
        when = datetime.fromisoformat(event["time"]).replace(tzinfo=UTC)
        second = (when - _start(shift)).total_seconds()
        during = (f for f in faults if f.asset == event["asset"] and f.start <= second < f.stop)
        blamed[next(during, None)][event["top_sensors"][0]["name"]] += 1
    rows: list[list[object]] = []
    for fault in faults:
        counts, records = blamed[fault], fault.stop - fault.start
        top_sensor = counts.most_common(1)[0][0] if counts else ""
        rows.append([f"{fault.asset}, {fault.kind}", records, counts.total(), top_sensor])
    healthy = SHIFT * PUMPS - sum(fault.stop - fault.start for fault in faults)
    rows.append(["healthy, or just repaired", f"{healthy:,}", blamed[None].total(), ""])
    terminal.show_table(["", "Records", "Flagged", "Sensor blamed most"], rows, left=[0, 3])
    for incident in client.incidents(last=2 * len(faults)):
        out.print(terminal.incident_line(incident))
    status = client.status()
    out.print(f"\n{status['records_scored']:,} records were scored on {status['device']}.")
