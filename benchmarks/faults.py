"""Send records while everything breaks, then compare the events with offline scoring.

python -m benchmarks.faults [--records 1000000] [--faults 240] [--seed 0]
"""

import argparse
import random
import secrets
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np

from latentwatch import Model
from latentwatch.formats import block
from latentwatch.formats.frame import to_batch
from latentwatch.simulator import example_faults, simulate
from latentwatch_service.storage.private_redis import free_port
from tests.proxy import Proxy
from tests.rig import ADMIN, PUMPS, RedisServer, Service, wait_for

REPLICAS, PARTITIONS, ASSETS = 3, 4, 20
REQUEST_RECORDS = 250
LEASE_SECONDS = 5


class Deployment(ExitStack):
    def __init__(self, chance):
        super().__init__()
        self.chance = chance
        self.redis = self.enter_context(RedisServer("appendonly yes", "appendfsync always"))
        self.proxy = self.enter_context(Proxy(self.redis.port))
        self.http = self.enter_context(httpx.Client(headers=ADMIN, timeout=2))
        self.ports = [free_port() for _ in range(REPLICAS)]
        self.replicas = [self._start(port) for port in self.ports]
        self.thaws = []

    def _start(self, port):
        return self.enter_context(Service(self.proxy, "--port", port, "--partitions", PARTITIONS))

    def insist(self, method, path, **options):
        """As a client behind a load balancer would: ask any replica, until one says yes."""

        def attempt():
            url = f"http://127.0.0.1:{random.choice(self.ports)}{path}"
            reply = self.http.request(method, url, **options)
            assert reply.status_code in (200, 202, 429, 503), reply.text
            return reply.is_success and reply.json()

        return wait_for(attempt, 120)

    def kill_replica(self):
        place = self.chance.randrange(REPLICAS)
        self.replicas[place].stop(signal.SIGKILL)
        self.replicas[place] = self._start(self.ports[place])

    def freeze_replica(self):
        """Some thaw within their lease, and some to find it taken."""
        process = self.chance.choice(self.replicas).process
        process.send_signal(signal.SIGSTOP)
        seconds = self.chance.choice([0.2, 1, LEASE_SECONDS + 2])
        self.thaws.append(threading.Timer(seconds, process.send_signal, [signal.SIGCONT]))
        self.thaws[-1].start()

    def kill_redis(self):
        self.redis.kill()
        self.redis.start()

    def cut_connections(self):
        self.proxy.cut()

    def lose_a_reply(self):
        self.proxy.swallow_replies = True


def fault_run(records, faults, seed):
    """Returns the faults by kind, and the number of events. Raises if anything is amiss."""
    model, seconds = Model.load(PUMPS, "cpu"), records // ASSETS
    plant = simulate(seconds, pumps=ASSETS, faults=example_faults(seconds), seed=seed)
    batch = to_batch(plant.with_row_index("id"), model.manifest, model.manifest.meta)
    thresholds = [model.threshold * factor for factor in (0.5, 1, 2)]
    chance, done = random.Random(seed), Counter()
    settled = []  # (a threshold, the first record that was sent after it was set)

    with Deployment(chance) as site, ThreadPoolExecutor(1) as sender:
        sent = 0

        def send_until(stop):
            nonlocal sent
            while sent < stop:
                part = batch.slice(sent, min(sent + REQUEST_RECORDS, stop))
                body, once = (
                    block.encode(part, model.sensors),
                    {"Idempotency-Key": secrets.token_hex()},
                )
                assert site.insist("POST", "/v1/records", content=body, headers=once)[
                    "accepted"
                ] == len(part)
                sent += len(part)
                time.sleep(0.02)

        def change_threshold():
            threshold = chance.choice(thresholds)
            site.insist("PUT", "/v1/admin/threshold", json={"threshold": threshold})
            settled.append((threshold, min(sent + REQUEST_RECORDS, len(batch))))

        kinds = [site.kill_replica, site.freeze_replica, site.kill_redis, site.cut_connections]
        kinds += [site.lose_a_reply, change_threshold]
        order = (kinds * faults)[:faults]
        for number, fault in enumerate(chance.sample(order, faults), 1):
            sending = sender.submit(send_until, len(batch) * number // faults)
            time.sleep(chance.uniform(0, 0.2))
            fault()
            done[fault.__name__] += 1
            sending.result()
        for thaw in site.thaws:
            thaw.join()
        status = site.replicas[0].drained(120)
        events = list(site.replicas[0].client.events())

    scores = model.score(plant).score
    totals = [status[key] for key in ("records_scored", "anomalies", "dead_letters", "lost")]
    assert totals == [len(batch), len(events), 0, 0], status
    _compare(events, scores, [(model.threshold, 0), *settled])
    return done, len(events)


def _compare(events, scores, settled):
    """A record is judged by the threshold in force when it was sent, or by a later one."""
    ids = np.array([event["id"] for event in events])
    assert len(set(ids)) == len({event["event_id"] for event in events}) == len(events)
    np.testing.assert_allclose([event["score"] for event in events], scores[ids], 1e-4)
    values, starts = map(np.array, zip(*settled, strict=True))
    epoch = np.searchsorted(starts, np.arange(len(scores)), "right") - 1
    highest_since = np.maximum.accumulate(values[::-1])[::-1]
    assert set(np.flatnonzero(scores > highest_since[epoch] * (1 + 1e-4))) <= set(ids)
    last_seen = {}
    for event in events:
        assert event["score"] > event["threshold"] in values[epoch[event["id"]] :]
        assert event["id"] > last_seen.get(event["asset"], -1), "out of order"
        last_seen[event["asset"]] = event["id"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=240)
    parser.add_argument("--seed", type=int, default=0)
    options, start = parser.parse_args(), time.monotonic()
    done, events = fault_run(options.records, options.faults, options.seed)
    print(f"{options.records:,} records, {done.total()} faults: {dict(done)}")
    print(
        f"{events:,} events; none lost, repeated or out of order. {time.monotonic() - start:.0f} s"
    )


if __name__ == "__main__":
    main()
