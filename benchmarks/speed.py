"""latentwatch beside its peers, in one run. Prints tables, and draws docs/speed.svg.

python -m benchmarks.speed [--data FOLDER]    Needs wrk, and `pip install mosec pyod tqdm`.
"""

import argparse
import json
import logging
import os
import tempfile
import threading
import time
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import rates, workload
from benchmarks.chart import draw
from benchmarks.load import peer_server
from benchmarks.workload import as_arrow, as_json, plant
from tests.rig import ROOT, resident_bytes, wait_for

ROWS = []


def show(title, ours, peer_name, peer, required):
    ROWS.append((title, ours, peer_name, peer))
    cells = title, f"{ours:,.0f}", peer_name, f"{peer:,.0f}", f"{ours / peer:.2f}", str(required)
    print("|", " | ".join(cells), "|", flush=True)


def http(service, model, seconds):
    many, one = plant(1000), plant(1)

    def rate(url, table, connections, encode=as_json):
        return rates.scoring(url, service.model, table, encode(table), connections, seconds)

    ours_many, ours_one = rate(service.url, many, 4)[0], rate(service.url, one, 64)[0]
    with peer_server("mosec_server", model, 1) as url:
        show("Score, 1,000 JSON records a request", ours_many, "Mosec", rate(url, many, 4)[0], 1.7)
        waits = rate(service.url, one, 1)[1], rate(url, one, 1)[1]
    with peer_server("mosec_server", model, 64) as url:
        show("Score, 1 record a request", ours_one, "Mosec", rate(url, one, 64)[0], 0.85)
    with peer_server("plain_fastapi", model) as url:
        plain = rate(url, many, 4)[0]
    show("Score, 1,000 JSON records a request", ours_many, "FastAPI + pydantic", plain, 3)
    stored = rates.ingest(service, plant(16_000), as_json, 4, seconds)
    show("Store and score, 1,000 JSON records a request", stored, "FastAPI + pydantic", plain, 4)
    feed = {"values": many.to_numpy(order="c")}
    alone = rates.best_of(
        lambda: [
            service.model.runtime.session.run(["reconstruction_error"], feed) for _ in range(500)
        ]
    )
    show(
        "Score, 1,000 Arrow records a request",
        rate(service.url, many, 4, as_arrow)[0],
        "the model alone",
        500_000 / alone,
        0.7,
    )
    return waits, ours_many, ours_one, stored


def streams(service, model):
    """Returns the rate for JSON."""
    table, ours, peers = plant(1000), {}, {}
    for form, records, required in (("JSON", 400_000, 1.7), ("pairs", 120_000, 1.2)):
        peers[form] = rates.peer_drain(service, model, table, form, records)
        ours[form] = rates.drain(service, table, form, records)
        show(f"Drain a stream of {form}", ours[form], "redis-py loop", peers[form], required)
    blocks = rates.drain(service, table, "blocks", 900_000)
    show("Drain a stream of blocks", blocks, "redis-py loop, JSON", peers["JSON"], 10)
    return ours["JSON"]


def with_history(service, seconds, plain_rates):
    """The default score, with 1,000 assets that take turns."""
    many, one = plant(1000, assets=1000), plant(1, assets=1)
    found = [
        rates.scoring(service.url, service.model, table, as_json(table), connections, seconds)[0]
        for table, connections in ((many, 4), (one, 64))
    ]
    fleet = plant(16_000, assets=1000).drop("time")
    found.append(rates.ingest(service, fleet, as_json, 4, seconds))
    found.append(rates.drain(service, fleet, "JSON", 400_000))
    titles = "score 1,000", "score 1", "store and score", "drain JSON"
    for title, ours, plain in zip(titles, found, plain_rates, strict=True):
        show(f"Default score: {title}", ours, "the reconstruction score alone", plain, 0.7)


def delays(service, seconds=8):
    """From POST to event at 10,000 records a second, in requests of 20 with one record flagged."""
    table = plant(20)
    table[0, 0] = 500
    template, sent, found = as_json(table.with_columns(id=pl.lit("@"))), {}, []
    redis, stream = service.redis.client, service.key("anomalies")
    service.drained()
    time.sleep(1.5)

    def listen(after):
        while reply := redis.xread({stream: after}, block=1000):
            now, entries = time.perf_counter(), reply[0][1]
            found.extend(now - sent[json.loads(x[b"body"])["id"]] for _, x in entries)
            after = entries[-1][0]

    listener = threading.Thread(target=listen, args=["$"])
    listener.start()
    connection = HTTPConnection("127.0.0.1", service.port)
    start = time.perf_counter() + 0.1
    for number in range(500 * seconds):
        time.sleep(max(0, start + number / 500 - time.perf_counter()))
        sent[str(number)] = time.perf_counter()
        connection.request("POST", "/v1/records", template.replace(b"@", b"%d" % number))
        connection.getresponse().read()
    listener.join()
    return 1000 * np.quantile(found, [0.5, 0.99])


def cpu_seconds(service, action):
    def busy():
        ticks = Path(f"/proc/{service.process.pid}/stat").read_text().split()[13:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    before = busy()
    action()
    return busy() - before


def bystanders(service):
    """What an open dashboard costs, and how long the largest request keeps others waiting."""
    service.client.send(plant(50_000, assets=1000))
    redis, pulse = service.redis.client, service.key("pulse")
    wait_for(lambda: service.drained()["drift"])
    for _ in range(300):  # as many as the dashboard reads
        redis.xadd(pulse, redis.xrevrange(pulse, count=1)[0][1])
    paths = "/v1/status", "/v1/live", "/v1/incidents/open?limit=50", "/v1/incidents?limit=100"
    share = cpu_seconds(service, lambda: [service.http.get(path) for path in paths * 20]) / (20 * 2)
    huge = threading.Thread(target=service.post, args=("/v1/score", as_json(plant(16_000))))
    huge.start()
    waits = []
    while huge.is_alive():
        waits.append(rates.best_of(lambda: service.http.get("/healthz"), 1))
    print(f"An open dashboard: {share:.1%} of a core.")
    print(f"/healthz during a 15 MB request: at most {1000 * max(waits):.0f} ms.")


def sweep(data):
    """Twelve sizes on one of the `servers` files."""
    from pyod.models.auto_encoder import AutoEncoder

    from latentwatch_training import train

    table = (
        pl.read_parquet(data / "servers" / "omi-1.parquet")
        .filter(run="train")
        .drop("run", "anomaly")
    )
    ours = rates.best_of(lambda: train(table, bottleneck=range(1, 13), score="reconstruction"), 1)
    values = table.drop("time").to_numpy()
    peer = sum(
        rates.best_of(
            lambda size=size: AutoEncoder(hidden_neuron_list=[128, 64, size], verbose=0).fit(
                values
            ),
            1,
        )
        for size in range(1, 13)
    )
    print(
        f"A sweep of 12 sizes: {ours:.1f} s; PyOD: {peer:.1f} s; {peer / ours:.1f} times as fast."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--models", type=Path, help="a folder that keeps the trained models")
    parser.add_argument("--data", type=Path, help="the folder that holds servers/, for the sweep")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Workload | Records a second | Peer | The peer's | Ratio | Aim |")
    print("|---|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        model, default = (
            workload.trained(options.models or Path(scratch), 52, x)
            for x in ("reconstruction", "auto")
        )
        start = time.perf_counter()
        with rates.served(model) as service:
            wait_for(lambda: service.http.get("/readyz").is_success)
            ready, idle = (
                time.perf_counter() - start,
                cpu_seconds(service, lambda: time.sleep(5)) / 5,
            )
            median, worst = delays(service)
            waits, *plain_rates = http(service, model, options.seconds)
            plain_rates.append(streams(service, model))
            memory = resident_bytes(service.process.pid, "VmHWM")
        with rates.served(default) as service:
            with_history(service, options.seconds, plain_rates)
            bystanders(service)
    print(f"\nOne connection, median: {waits[0]:.3f} ms; Mosec unbatched: {waits[1]:.3f} ms.")
    print(f"POST to event: median {median:.1f} ms, p99 {worst:.1f} ms.")
    print(f"Ready in {ready:.1f} s; idle at {idle:.1%} of a core; at most {memory / 1e6:.0f} MB.")
    draw([row for row in ROWS if "alone" not in row[2]], ROOT / "docs" / "speed.svg")
    if options.data:
        sweep(options.data)


if __name__ == "__main__":
    main()
