"""The private Redis, which `serve` runs as a child process when it has no Redis URL."""

import fcntl
import logging
import secrets
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

import redis

from latentwatch.errors import LatentwatchError
from latentwatch.local import REDIS_URL
from latentwatch_service import secret_files
from latentwatch_service.storage import append_only
from latentwatch_service.storage.redis_binaries import VALKEY, fetch_server, installed_servers

log = logging.getLogger("latentwatch")

# With no RDB preamble the files hold plain commands, which every Redis and Valkey can read.
SETTINGS = """\
bind 127.0.0.1
port {port}
requirepass {password}
save ""
appendonly yes
appendfsync always
aof-use-rdb-preamble no
auto-aof-rewrite-min-size 512mb
maxmemory 1gb
maxmemory-policy noeviction
proto-max-bulk-len 64mb
logfile redis.log
"""

# The shell becomes the server. A watcher waits for the pipe on stdin to close, which it does
# however the parent ends, and then stops their process group.
_TIED_TO_PARENT = 'exec 3<&0; (read -r _ <&3; kill 0) & exec "$@" 0</dev/null'
_LOCK_WAIT = 5.0  # seconds; the Redis of a service that was killed needs a moment to stop


@contextmanager
def private_redis(
    folder: Path, on_repair: Callable[[append_only.Repair], object] = lambda _: None
) -> Iterator[str]:
    """Run Redis in the data folder, restart it if it dies, and yield its URL."""
    address = f"redis://default:{secrets.token_hex(24)}@127.0.0.1:{free_port()}"
    url = secret_files.read_or_create(folder / REDIS_URL, address)
    home = folder / "redis"
    home.mkdir(mode=0o700, exist_ok=True)
    with (home / "lock").open("w") as lock:
        _acquire(lock, folder)
        parts = urlsplit(url)
        (home / "redis.conf").write_text(SETTINGS.format(port=parts.port, password=parts.password))
        if repair := append_only.cut_zero_tail(home):
            log.error("%d %s", *repair)
            on_repair(repair)
        command, child = _start(home, url, lock)
        stopping = threading.Event()

        def supervise() -> None:
            nonlocal child
            while not stopping.wait(0.5):
                if child.poll() is not None:
                    log.error("The private Redis ended; restarting it. See %s", home / "redis.log")
                    stop(child)
                    child = launch(command, home, lock)

        supervisor = threading.Thread(target=supervise, daemon=True)
        try:
            supervisor.start()
            yield url
        finally:
            stopping.set()
            if supervisor.is_alive():
                supervisor.join()
            stop(child)


def launch(
    command: Sequence[str], home: Path, lock: IO[str] | None = None
) -> subprocess.Popen[bytes]:
    """Start a server that cannot outlive this process, and that Ctrl-C does not reach first."""
    return subprocess.Popen(
        ["sh", "-c", _TIED_TO_PARENT, "sh", *command],
        cwd=home,
        stdin=subprocess.PIPE,
        start_new_session=True,
        pass_fds=[lock.fileno()] if lock else [],  # the folder stays locked while Redis runs
    )


def stop(child: subprocess.Popen[bytes]) -> None:
    child.communicate()


def find_server() -> str:
    return next(installed_servers(), None) or fetch_server(*VALKEY)


def _start(home: Path, url: str, lock: IO[str]) -> tuple[list[str], subprocess.Popen[bytes]]:
    """Start the first server that can read the folder, and have it rewrite a binary snapshot."""
    snapshot = append_only.snapshot_format(home)
    for server in _servers(snapshot):
        command = [server, "redis.conf"]
        child = launch(command, home, lock)
        try:
            with redis.Redis.from_url(url) as client:
                if _has_started(child, client):
                    if snapshot:
                        with suppress(redis.RedisError):  # the next start tries again
                            client.bgrewriteaof()
                    return command, child
        except BaseException:
            stop(child)
            raise
        stop(child)
        if not _is_free(port := urlsplit(url).port or 0):
            raise LatentwatchError(
                f"port {port}, which the private Redis uses, is taken; "
                f"free it, or change the port in {home.parent / REDIS_URL}"
            )
        log.warning("%s did not start: %s", server, _last_log_line(home))
    raise LatentwatchError(
        f"the private Redis did not start ({_last_log_line(home)}); see {home / 'redis.log'}"
    )


def _servers(snapshot: bytes | None) -> Iterator[str]:
    """The servers to try. A snapshot may need one of the kind that wrote it."""
    installed = list(installed_servers())
    yield from installed
    if snapshot and append_only.needs_recent_redis(snapshot):
        yield fetch_server("redis-server", "8.*")
    elif snapshot or not installed:
        yield fetch_server(*VALKEY)


def free_port() -> int:
    """A free port below the ephemeral range, so that no outgoing connection takes it."""
    while not _is_free(port := 20_000 + secrets.randbelow(10_000)):
        pass
    return port


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _acquire(lock: IO[str], folder: Path) -> None:
    deadline = time.monotonic() + _LOCK_WAIT
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.05)
    raise LatentwatchError(
        f"another `latentwatch serve` is using {folder}; stop it, or give another --data-dir"
    )


def _has_started(child: subprocess.Popen[bytes], client: redis.Redis) -> bool:
    while child.poll() is None:
        try:
            return bool(client.ping())
        except redis.RedisError:  # not listening yet, or still loading its data
            time.sleep(0.02)
    return False


def _last_log_line(home: Path) -> str:
    with suppress(OSError, IndexError):
        line = (home / "redis.log").read_text(errors="replace").splitlines()[-1]
        return line.partition(" # ")[2] or line
    return "it wrote no log"
