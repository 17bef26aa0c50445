"""The private Redis, which `serve` runs as a child process when it has no Redis URL."""

import asyncio
import fcntl
import logging
import secrets
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

import platformdirs
import redis

from latentwatch.errors import LatentwatchError
from latentwatch.local import REDIS_URL
from latentwatch_service import secret_files

log = logging.getLogger("latentwatch")

SETTINGS = """\
bind 127.0.0.1
port {port}
requirepass {password}
save ""
appendonly yes
appendfsync always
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
def private_redis(folder: Path) -> Iterator[str]:
    """Run Redis in the data folder, restart it if it dies, and yield its URL."""
    address = f"redis://default:{secrets.token_hex(24)}@127.0.0.1:{free_port()}"
    url = secret_files.read_or_create(folder / REDIS_URL, address)
    home = folder / "redis"
    home.mkdir(mode=0o700, exist_ok=True)
    with (home / "lock").open("w") as lock:
        _acquire(lock, folder)
        parts = urlsplit(url)
        (home / "redis.conf").write_text(SETTINGS.format(port=parts.port, password=parts.password))
        command = [find_server(), "redis.conf"]
        child = launch(command, home, lock)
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
            _await_start(child, url, folder)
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
    if found := shutil.which("redis-server") or shutil.which("valkey-server"):
        return found
    return fetch_server("valkey-server", ">=8")


def fetch_server(package: str, versions: str) -> str:
    """Install a server from conda-forge into the user's cache, once."""
    cache = platformdirs.user_cache_path("latentwatch", ensure_exists=True)
    prefix = cache / f"{package}-{versions.strip('<>=.*')}"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            log.warning("Fetching %s from conda-forge into %s, once.", package, prefix)
            try:
                install = _install(f"{package} {versions}", prefix, cache)
                with ThreadPoolExecutor(1) as thread:  # the caller may be running an event loop
                    thread.submit(asyncio.run, install).result()
            except Exception as error:  # rattler's errors share no narrower class
                raise LatentwatchError(
                    f"no Redis is installed, and fetching {package} failed ({error}); "
                    "install redis-server or valkey-server, or give --redis"
                ) from None
            (prefix / "complete").touch()
    return str(prefix / "bin" / package)


async def _install(spec: str, prefix: Path, cache: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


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


def _await_start(child: subprocess.Popen[bytes], url: str, folder: Path) -> None:
    with redis.Redis.from_url(url) as client:
        while child.poll() is None:
            try:
                client.ping()
                return
            except redis.RedisError:  # not listening yet, or still loading its data
                time.sleep(0.02)
    port = urlsplit(url).port or 0
    if not _is_free(port):
        raise LatentwatchError(
            f"port {port}, which the private Redis uses, is taken; "
            f"free it, or change the port in {folder / REDIS_URL}"
        )
    raise LatentwatchError(f"the private Redis did not start; see {folder / 'redis' / 'redis.log'}")
