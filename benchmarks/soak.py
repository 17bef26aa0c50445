"""Steady load with nobody reading the events, to see memory level off.

python -m benchmarks.soak [--minutes 10]
"""

import argparse
import time
from datetime import timedelta

from latentwatch.simulator import START, example_faults, simulate
from tests.rig import RedisServer, Service, resident_bytes

RATE, ASSETS = 20_000, 1000  # records a second


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    minutes = parser.parse_args().minutes
    seconds = RATE // ASSETS * 5
    plant = simulate(seconds, pumps=ASSETS, faults=example_faults(seconds), start=START)
    print("| Minute | Records | Events | Service, MB | Redis, MB |\n|--:|--:|--:|--:|--:|")
    with RedisServer("appendonly yes", "maxmemory 256mb") as redis, Service(redis) as service:
        service.client.set_threshold(false_alarm_rate=0.05)
        start = time.monotonic()
        for tick in range(1, minutes * 12 + 1):
            service.client.send(
                plant.with_columns(plant["time"] + timedelta(seconds=tick * seconds))
            )
            time.sleep(max(0, start + 5 * tick - time.monotonic()))
            if tick % 12 == 0:
                status = service.drained()
                sizes = resident_bytes(service.process.pid), redis.client.info()["used_memory"]
                counts = tick // 12, status["records_scored"], status["anomalies"]
                cells = [*counts, *(round(size / 1e6) for size in sizes)]
                print("|", " | ".join(f"{cell:,}" for cell in cells), "|", flush=True)


if __name__ == "__main__":
    main()
