"""One fault run: keyed blocks and small requests with no key, sent while faults strike."""

import random
import secrets
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.faults import checks
from benchmarks.faults.deployments import OneAddress
from latentwatch import Model
from latentwatch.formats import block
from latentwatch.formats.frame import to_batch
from latentwatch.simulator import Fault, simulate
from tests.records import FAULTY
from tests.rig import PUMPS, bodies, wait_for

ASSETS = 20
REQUEST_RECORDS = 250
UNKEYED_SENDERS, UNKEYED_REQUESTS = 2, 6  # each sender's, for each fault


class Senders:
    def __init__(self, site, model, batch):
        self._site, self._model, self._batch = site, model, batch
        self.sent = 0  # keyed records
        self.unknown = {}  # for each unkeyed record, its attempts whose outcome is unknown
        self.settled = [(model.threshold, 0)]  # a threshold, and the first record sent after it

    def send_keyed(self, stop):
        while self.sent < stop:
            part = self._batch.slice(self.sent, min(self.sent + REQUEST_RECORDS, stop))
            body = block.encode(part, self._model.sensors)
            once = {"Idempotency-Key": secrets.token_hex()}
            assert self._site.post(content=body, headers=once)[0] == len(part)
            self.sent += len(part)
            time.sleep(0.05)

    def send_unkeyed(self, asset):
        """Each record is flagged at any threshold, so its events count its copies."""
        for _ in range(UNKEYED_REQUESTS):
            record = FAULTY | {"asset": asset, "id": f"u{secrets.token_hex(8)}", "vibration": 1e39}
            accepted, self.unknown[record["id"]] = self._site.post(json=record)
            assert accepted == 1
            time.sleep(0.03)

    def change_threshold(self):
        threshold = self._model.threshold * self._site.chance.choice([0.5, 1, 2])
        self._site.put("/v1/admin/threshold", {"threshold": threshold})
        self.settled.append((threshold, min(self.sent + REQUEST_RECORDS, len(self._batch))))


def fault_run(records, faults, seed, deployment=OneAddress):
    """Returns the faults by kind, and totals by name. Raises if anything is amiss."""
    model, chance, done = Model.load(PUMPS, "cpu"), random.Random(seed), Counter()
    plant = _plant(records // ASSETS, seed)
    batch = to_batch(plant.with_row_index("id"), model.manifest, model.manifest.meta)

    # The deployment closes first, which ends the senders if the run fails.
    with ThreadPoolExecutor(1 + UNKEYED_SENDERS) as threads, deployment(chance) as site:
        site.start()
        site.put("/v1/admin/rules", {"silent_seconds": 0})
        senders = Senders(site, model, batch)
        kinds = [*(getattr(site, name) for name in site.FAULTS), senders.change_threshold]
        for number, fault in enumerate(chance.sample((kinds * faults)[:faults], faults), 1):
            sending = [threads.submit(senders.send_keyed, len(batch) * number // faults)]
            for sender in range(UNKEYED_SENDERS):
                sending.append(threads.submit(senders.send_unkeyed, f"unkeyed-{sender}"))
            time.sleep(chance.uniform(0, 0.2))
            fault()
            done[fault.__name__] += 1
            for future in sending:
                future.result()
        site.thaw()
        status, events, incidents = wait_for(lambda: _outputs(site), 120)
        delivered = _deliveries(site.receiver, incidents)

    keyed = [event for event in events if event["asset"].startswith("pump")]
    copies = Counter(event["id"] for event in events if event["asset"].startswith("unkeyed"))
    totals = [status[key] for key in ("records_scored", "anomalies", "dead_letters", "lost")]
    checks.written_once(events + incidents)
    checks.match_offline_scores(keyed, model.score(plant).score, senders.settled)
    checks.stored_as_often_as_sent(copies, senders.unknown)
    checks.incidents_are_whole(incidents, status["open_incidents"])
    checks.incidents_cover_streaks(incidents, keyed, ASSETS)
    expected = [len(batch) + copies.total(), len(events), 0, 0]
    assert totals == expected, (totals, expected)
    written = {entry["event_id"] for entry in incidents}
    assert written <= set(delivered), f"never delivered: {written - set(delivered)}"
    return done, {
        "keyed records": len(batch),
        "unkeyed records": len(copies),
        "attempts at those with an unknown outcome": sum(senders.unknown.values()),
        "extra copies that their retries stored": copies.total() - len(copies),
        "events": len(events),
        "incident entries": len(incidents),
        "repeated deliveries": len(delivered) - len(set(delivered)),
        "entries delivered from a primary that then discarded them": len(set(delivered) - written),
    }


def _plant(seconds, seed):
    """Pump after pump has a short fault, so that incidents open and close all the time."""
    starts = enumerate(range(50, seconds, 50))
    faults = [Fault("worn bearing", f"pump-{1 + n % ASSETS}", at, at + 30) for n, at in starts]
    return simulate(seconds, pumps=ASSETS, faults=faults, seed=seed)


def _outputs(site):
    """Status and the output streams, once scoring has come to rest."""
    replica, keys = site.replicas[0], ("backlog", "records_scored")
    before = replica.drained(120)
    streams = [bodies(site.primary, replica.key(name)) for name in ("anomalies", "incidents")]
    after = replica.status()
    return all(before[key] == after.get(key) for key in keys) and (after, *streams)


def _deliveries(receiver, incidents):
    """Wait while entries are outstanding, unless none has come for two minutes."""
    written, count, deadline = {entry["event_id"] for entry in incidents}, -1, 0
    while not written <= set(receiver.taken):
        if count < len(receiver.taken):
            count, deadline = len(receiver.taken), time.monotonic() + 120
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    return receiver.taken
