"""Real processes for the tests and the benchmarks: Redis servers, services and commands."""

import fcntl
import json
import os
import random
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import redis

from latentwatch import Client
from latentwatch_service.storage import private_redis

ROOT = Path(__file__).parent.parent
PUMPS = ROOT / "models" / "pumps.onnx"
ADMIN_TOKEN = "admin-secret-4f1c"
ADMIN = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
COMMAND = [sys.executable, "-m", "latentwatch_cli"]

# The shell becomes the command. When the pipe on stdin closes, which it does however the tests end,
# a watcher kills the process group. SIGKILL, because a frozen process or a Redis on a full disk
# outlasts SIGTERM. With SIGXFSZ ignored, a limit on file size acts as a full disk.
_TIED = """trap '' XFSZ; exec 3<&0; ( (read -r _ <&3; kill -9 0) & ); exec "$@" 0</dev/null 3<&-"""
_PORT_LOCKS = os.open(
    Path(tempfile.gettempdir()) / f"latentwatch-ports-{os.getuid()}", os.O_CREAT | os.O_RDWR, 0o600
)
_ports = iter(random.SystemRandom().sample(range(10_000, 20_000), 10_000))


def reserve_port():
    """A free port that no other test process takes, even while its server is down."""
    for port in _ports:
        with suppress(OSError):
            fcntl.lockf(_PORT_LOCKS, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            socket.create_server(("127.0.0.1", port)).close()
            return port
    raise AssertionError("no port is free")


def launch(command, **options):
    """Start a process that cannot outlive this one. `end` it when done."""
    tied = ["sh", "-c", _TIED, "sh", *command]
    return subprocess.Popen(tied, stdin=subprocess.PIPE, start_new_session=True, **options)


def end(process):
    process.kill()
    process.stdin.close()
    process.wait()


def wait_for(condition, seconds=30):
    """Return the first true result. While a server is out of reach, that is a no."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := condition():
                return result
        except (redis.RedisError, httpx.TransportError):
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)


def run(*arguments, env=None, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | (env or {}),
        **options,
    )


def resident_bytes(pid, field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


class RedisServer:
    def __init__(self, *settings, binary=None, port=None, url=None, prefix=()):
        self._folder = tempfile.TemporaryDirectory()
        self.home = Path(self._folder.name)
        self.port = port or reserve_port()
        self.url = url or f"redis://127.0.0.1:{self.port}"
        base = ["bind 127.0.0.1", f"port {self.port}", "logfile redis.log"]
        (self.home / "redis.conf").write_text("\n".join([*base, *settings]))
        self._command = [*prefix, binary or private_redis.find_server(), "redis.conf"]
        if any(setting.startswith("sentinel") for setting in settings):
            self._command.append("--sentinel")
        self.client = redis.Redis.from_url(self.url, protocol=2)
        self.process = None
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise

    def start(self):
        def answers():
            assert self.process.poll() is None, (self.home / "redis.log").read_text()
            return self.client.ping()

        if self.process:
            self.kill()
        self.process = launch(self._command, cwd=self.home)
        wait_for(answers)

    def kill(self):
        end(self.process)

    def fill_disk(self, full=True):
        """Make every write to a file fail, or work again."""
        limit = 0 if full else resource.RLIM_INFINITY
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

    def follows(self, primary):
        """Whether this is a replica of `primary` that has caught up with it."""
        ahead, own = primary.client.info("replication"), self.client.info("replication")
        listed = [ahead[f"slave{number}"] for number in range(ahead["connected_slaves"])]
        return (
            any((x["port"], x["state"]) == (self.port, "online") for x in listed)
            and own.get("master_link_status") == "up"
            and own["master_repl_offset"] >= ahead["master_repl_offset"]
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        if self.process:
            self.kill()
        self._folder.cleanup()


class Service:
    """A `latentwatch serve` process. With `redis=None` it runs its private Redis."""

    def __init__(self, redis, *options, name="pumps", model=PUMPS, env=None, prefix=(), wait=True):
        self.name = name
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        arguments = [f"{name}={model}", "--port", "0", "--device", "cpu", *map(str, options)]
        if redis:
            arguments += ["--redis", getattr(redis, "url", redis), "--admin-token", ADMIN_TOKEN]
        self.process = launch(
            [*prefix, *COMMAND, "serve", *arguments], stderr=self._log, env=os.environ | (env or {})
        )
        self.http = self.client = None
        try:
            if wait:
                self.connect()
        except BaseException:
            self.__exit__()
            raise

    def connect(self):
        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"Listening on \S+:(\d+),", self.log)

        self.port = int(wait_for(listening, 120)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, params={"detector": self.name}, timeout=30)
        self.client = Client(self.url, detector=self.name, admin_token=ADMIN_TOKEN)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def key(self, suffix):
        return f"latentwatch:{{{self.name}}}:{suffix}"

    def post(self, path, content, **options):
        """Unlike httpx's own encoder, this one lets NaN and infinity through."""
        body = content if isinstance(content, bytes | str) else json.dumps(content)
        return self.http.post(path, content=body, **options)

    def status(self):
        return self.http.get("/v1/status", headers=ADMIN).json()

    def problems(self):
        """The message of each problem in status, by its kind."""
        return {problem["kind"]: problem["message"] for problem in self.status()["problems"]}

    def problem(self, kind):
        """Its message, once it is listed. That may be just after the backlog has drained."""
        return wait_for(lambda: self.problems().get(kind))

    def drained(self, seconds=30):
        return wait_for(lambda: (now := self.status()).get("backlog") == 0 and now, seconds)

    def metric(self, name):
        text = self.http.get("/metrics").text
        line = rf'^latentwatch_{name}\{{[^}}]*detector="{self.name}"[^}}]*\}} (\S+)$'
        return float(re.search(line, text, re.MULTILINE)[1])

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with ExitStack() as stack:
            stack.callback(self._log.close)
            stack.callback(end, self.process)  # even if closing the client raises
            for client in filter(None, (self.http, self.client)):
                stack.callback(client.close)


class Sentinels(ExitStack):
    """A primary, its replicas and their Sentinels. `quick` shortens Sentinel's timers."""

    def __init__(self, *settings, replicas=1, sentinels=1, quick=True):
        super().__init__()
        with ExitStack() as stack:
            settings = ["repl-diskless-sync-delay 0", *settings]
            self.servers = [
                stack.enter_context(RedisServer(*settings)) for _ in range(1 + replicas)
            ]
            self.primary = self.servers[0]
            for replica in self.servers[1:]:
                replica.client.replicaof("127.0.0.1", self.primary.port)
                wait_for(lambda replica=replica: replica.follows(self.primary))
            watch = f"sentinel monitor plant 127.0.0.1 {self.primary.port} {sentinels // 2 + 1}"
            self.sentinels = [stack.enter_context(RedisServer(watch)) for _ in range(sentinels)]
            for sentinel in self.sentinels if quick else ():
                timers = ["info-period", 200, "ping-period", 100, "publish-period", 200]
                sentinel.client.execute_command("SENTINEL", "DEBUG", *timers)
            hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
            self.url = f"redis+sentinel://{hosts}/plant"
            self.push(stack.pop_all())

    def fail_over(self):
        """A planned failover. Returns when the old primary has discarded what only it had."""
        old, sentinel = self.primary, self.sentinels[-1].client

        def promoted():
            others = (server for server in self.servers if server is not old)
            return next((x for x in others if x.client.info()["role"] == "master"), None)

        wait_for(lambda: sentinel.execute_command("SENTINEL", "FAILOVER", "plant"), 60)
        self.primary = new = wait_for(promoted)
        living = [x for x in self.servers if x is not new and x.process.poll() is None]
        wait_for(lambda: all(server.follows(new) for server in living), 60)


def bodies(server, key):
    return [json.loads(fields[b"body"]) for _, fields in server.client.xrange(key)]
