"""Real processes for the tests and the benchmarks: Redis servers, services and commands."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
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
        self.port = port or private_redis.free_port()
        self.url = url or f"redis://127.0.0.1:{self.port}"
        base = ["bind 127.0.0.1", f"port {self.port}", "logfile redis.log"]
        (self.home / "redis.conf").write_text("\n".join([*base, *settings]))
        self._command = [*prefix, binary or private_redis.find_server(), "redis.conf"]
        if any(setting.startswith("sentinel") for setting in settings):
            self._command.append("--sentinel")
        self.client = redis.Redis.from_url(self.url, protocol=2)
        self.start()

    def start(self):
        self.process = private_redis.launch(self._command, self.home)
        wait_for(self.client.ping)

    def kill(self):
        self.process.kill()
        private_redis.stop(self.process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        if self.process.returncode is None:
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
        self.process = subprocess.Popen(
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
        if self.http:
            self.http.close()
            self.client.close()
        self.stop(signal.SIGKILL)
        self._log.close()


def bodies(server, key):
    return [json.loads(fields[b"body"]) for _, fields in server.client.xrange(key)]
