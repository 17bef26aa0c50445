"""Records of the simulated pumps, for the model in `models/`."""

from latentwatch.simulator import simulate

SENSORS = ["speed", "flow", "pressure", "current", "temperature", "vibration"]
HEALTHY = simulate(10, pumps=1, seed=5).select(SENSORS).row(0, named=True)
FAULTY = HEALTHY | {"vibration": HEALTHY["vibration"] + 3}


def numbered(record, count, **fields):
    return [record | {"id": number} | fields for number in range(count)]


def without(record, key):
    return {name: value for name, value in record.items() if name != key}
