"""Three replicas of the service on a replicated Redis, and the faults that can strike them."""

import base64
import random
import signal
import threading
import time
from contextlib import ExitStack

import httpx

from tests.proxy import Proxy
from tests.receiver import Receiver
from tests.rig import ADMIN, RedisServer, Sentinels, Service, wait_for

REPLICAS, PARTITIONS = 3, 4
LEASE_SECONDS = 5
SECRET = f"whsec_{base64.b64encode(b'the fault run signs with this').decode()}"


class Deployment(ExitStack):
    """Nothing starts before `start`, so a start that fails half way is cleaned up too."""

    def __init__(self, chance):
        super().__init__()
        self.chance = chance
        self.replicas, self._thaws = [], {}
        self._refuse_next = False

    def start(self):
        self._url = self.start_redis()
        self.receiver = self.enter_context(Receiver(self._answer))
        self.http = self.enter_context(httpx.Client(headers=ADMIN, timeout=2))
        self.callback(lambda: [thaw.cancel() for thaw in self._thaws.values()])
        self.replicas.extend(self._start_replica() for _ in range(REPLICAS))

    def _start_replica(self):
        webhook = ["--webhook", self.receiver.url, "--webhook-secret", SECRET]
        return self.enter_context(Service(self._url, "--partitions", PARTITIONS, *webhook))

    def awake(self):
        frozen = [replica for replica, thaw in self._thaws.copy().items() if thaw.is_alive()]
        return [replica for replica in self.replicas if replica not in frozen]

    def thaw(self):
        for thaw in self._thaws.values():
            thaw.join()

    def post(self, **options):
        """Post records through a load balancer, until a replica says yes.

        Returns how many were accepted, and how many attempts may have stored them unannounced.
        """
        unknown = 0

        def attempt():
            nonlocal unknown
            # A balancer takes a moment to notice a frozen replica.
            replicas = self.replicas if random.random() < 0.03 else self.awake() or self.replicas
            try:
                reply = self.http.post(f"{random.choice(replicas).url}/v1/records", **options)
            except httpx.TransportError as error:
                unknown += not isinstance(error, httpx.ConnectError)
                raise
            assert reply.status_code in (202, 429, 503), reply.text
            unknown += reply.status_code == 503
            return reply.is_success and reply.json()

        return wait_for(attempt, 120)["accepted"], unknown

    def put(self, path, content):
        """Each attempt is awaited to its end. One given up on could overrule a later change."""

        def attempt():
            replica = wait_for(self.awake)[0]
            reply = self.http.put(replica.url + path, json=content, timeout=None)
            assert reply.status_code in (200, 503), reply.text
            return reply.is_success

        wait_for(attempt, 120)

    def _await_notice(self, replicas):
        """The service learns of a new Redis replica at its next write, or within a second."""
        state, primary = self.replicas[0].key("state"), self.primary.client

        def noticed():
            server, live = primary.hmget(state, "replication:server", "replication:live")
            return (server.decode(), int(live)) == (primary.info()["master_replid"], replicas)

        wait_for(noticed)

    def kill_replica(self):
        place = self.chance.randrange(REPLICAS)
        self.replicas[place].__exit__()
        self.replicas[place] = self._start_replica()

    def freeze_replica(self):
        """Some thaw within their lease, and some to find it taken."""
        replica = self.chance.choice(wait_for(self.awake))
        seconds = self.chance.choice([0.2, 1, LEASE_SECONDS + 2])
        thaw = threading.Timer(seconds, replica.process.send_signal, [signal.SIGCONT])
        replica.process.send_signal(signal.SIGSTOP)
        thaw.start()
        self._thaws[replica] = thaw

    def refuse_a_delivery(self):
        self._refuse_next = True

    def _answer(self, _):
        refuses, self._refuse_next = self._refuse_next, False
        return 503 if refuses else 204


class OneAddress(Deployment):
    """A primary and its replica behind a proxy. Both sync every write to disk."""

    FAULTS = (
        *("kill_replica", "freeze_replica", "refuse_a_delivery", "kill_redis"),
        *("cut_connections", "lose_a_reply", "fill_disk", "demote_primary"),
    )

    def start_redis(self):
        settings = ["appendonly yes", "appendfsync always", "repl-diskless-sync-delay 0"]
        self.primary, self._standby = (self.enter_context(RedisServer(*settings)) for _ in "ab")
        self._standby.client.replicaof("127.0.0.1", self.primary.port)
        self._proxy = self.enter_context(Proxy(self.primary.port))
        return self._proxy.url

    def kill_redis(self):
        self.primary.kill()
        self.primary.start()

    def cut_connections(self):
        self._proxy.cut()

    def lose_a_reply(self):
        self._proxy.swallow_replies = True

    def fill_disk(self):
        """With `appendfsync always` Redis exits. With `everysec` it refuses writes."""
        redis, exits = self.primary, self.chance.random() < 0.5
        redis.client.config_set("appendfsync", "always" if exits else "everysec")
        wait_for(self.awake)  # so that something is written
        redis.fill_disk()
        if exits:
            wait_for(lambda: redis.process.poll() is not None)
            return redis.start()
        wait_for(lambda: redis.client.info()["aof_last_write_status"] == "err")
        time.sleep(0.2)
        redis.fill_disk(False)
        wait_for(lambda: redis.client.info()["aof_last_write_status"] == "ok")
        return redis.client.config_set("appendfsync", "always")

    def demote_primary(self):
        """The address moves, and the connections to the old primary stay open."""
        old, new = self.primary, self._standby
        wait_for(lambda: new.follows(old) and not _is_rewriting(new))
        self._await_notice(replicas=1)
        if self.chance.random() < 0.5:
            old.client.execute_command("FAILOVER")
            wait_for(lambda: old.client.info()["master_failover_state"] == "no-failover")
            assert new.client.info()["role"] == "master"
            self._proxy.target = new.port
        else:  # by hand, so that for a moment both are primaries
            new.client.replicaof("NO", "ONE")
            time.sleep(0.1)
            self._proxy.target = new.port
            time.sleep(0.1)
            old.client.replicaof("127.0.0.1", new.port)
        self.primary, self._standby = new, old


class WithSentinel(Deployment):
    """A primary with two replicas, and a Sentinel with short timers."""

    FAULTS = ("kill_replica", "freeze_replica", "refuse_a_delivery", "sentinel_failover")

    def start_redis(self):
        self._redis = self.enter_context(Sentinels(replicas=2))
        return self._redis.url

    @property
    def primary(self):
        return self._redis.primary

    def sentinel_failover(self):
        self._await_notice(replicas=2)
        self._redis.fail_over()


def _is_rewriting(redis):
    """After a full sync, a replica's disk is not complete until this ends."""
    info = redis.client.info("persistence")
    return info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]
