"""A simulated station of centrifugal pumps, for the demo, the examples and the tests.

Two things drive each pump: the speed of its motor and the opening of its valve. All six sensors
follow from those, so healthy records lie on a surface of two dimensions, and a fault leaves it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, get_args

import numpy as np
import polars as pl

from latentwatch.batch import Floats

RATED_SPEED = 2900.0  # rpm
SHUTOFF_PRESSURE = 6.0  # bar, at rated speed against a closed valve
DROOP = 3e-4  # bar lost inside the pump per (m3/h)^2
PIPE_RESISTANCE = 4e-4  # bar per (m3/h)^2, with the valve fully open
EFFICIENCY = 0.72
AMPS_PER_KILOWATT = 1.8
NOISE = {  # each instrument's standard deviation
    "speed": 4.0,  # rpm
    "flow": 0.35,  # m3/h
    "pressure": 0.02,  # bar
    "current": 0.1,  # A
    "temperature": 0.15,  # degrees C
    "vibration": 0.025,  # mm/s
}
ONSET = 20  # seconds in which a fault grows to its full size
START = datetime(2026, 1, 1, tzinfo=UTC)

FaultKind = Literal["worn bearing", "drifting pressure sensor", "blocked cooling fan"]


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    asset: str
    start: int  # seconds
    stop: int


def example_faults(seconds: int) -> list[Fault]:
    """One fault of each kind, on the first three pumps in turn."""
    tenth = seconds // 10
    return [
        Fault("worn bearing", "pump-1", 2 * tenth, 3 * tenth),
        Fault("drifting pressure sensor", "pump-2", 5 * tenth, 6 * tenth),
        Fault("blocked cooling fan", "pump-3", 8 * tenth, 9 * tenth),
    ]


def simulate(
    seconds: int,
    *,
    pumps: int = 4,
    faults: Sequence[Fault] = (),
    seed: int = 0,
    start: datetime = START,
) -> pl.DataFrame:
    """One record a second from each pump, in time order."""
    random = np.random.default_rng(seed)
    clock = np.datetime64(start.replace(tzinfo=None), "ms") + np.arange(seconds) * 1000
    tables = []
    for number in range(1, pumps + 1):
        asset = f"pump-{number}"
        severity = {kind: np.zeros(seconds) for kind in get_args(FaultKind)}
        for fault in faults:
            if fault.asset == asset:
                span = severity[fault.kind][fault.start : fault.stop]
                span[:] = np.minimum(1, (np.arange(len(span)) + 1) / ONSET)
        speed = _random_ramps(random, seconds, 0.7, 1.0)
        valve = _random_ramps(random, seconds, 0.45, 1.0)
        exact = _pump(speed, valve, *severity.values())
        read = {name: random.normal(exact[name], noise).round(3) for name, noise in NOISE.items()}
        tables.append(pl.DataFrame({"time": clock, "asset": [asset] * seconds, **read}))
    return pl.concat(tables).sort("time", maintain_order=True)


def _pump(
    speed: Floats, valve: Floats, wear: Floats, drift: Floats, blockage: Floats
) -> dict[str, Floats]:
    """Speed and valve are shares of their maximum; the faults run from 0 to 1."""
    # The pump settles where its curve (shutoff - droop q^2) meets the pipe's (resistance q^2).
    resistance = PIPE_RESISTANCE / valve**2
    flow = speed * np.sqrt(SHUTOFF_PRESSURE / (DROOP + resistance))
    pressure = resistance * flow**2
    friction = (1 + 0.5 * wear) * speed  # kW
    power = flow * pressure / 36 / EFFICIENCY + friction  # kW
    return {
        "speed": RATED_SPEED * speed,
        "flow": flow,
        "pressure": pressure + 0.8 * drift,
        "current": 2 + AMPS_PER_KILOWATT * power,
        "temperature": 30 + (1.2 * power + 8 * friction) * (1 + 0.4 * blockage),
        "vibration": (1.8 + 1.5 * wear) * speed**2 + 0.5 * (1 - valve),
    }


def _random_ramps(random: np.random.Generator, seconds: int, low: float, high: float) -> Floats:
    """A setting that ramps to a new random value every 15 seconds."""
    turns = np.arange(0, seconds + 15, 15)
    return np.interp(np.arange(seconds), turns, random.uniform(low, high, len(turns)))
