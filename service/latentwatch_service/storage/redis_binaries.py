"""Find a Redis or Valkey server on PATH, or fetch one from conda-forge."""

import asyncio
import fcntl
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from latentwatch.errors import LatentwatchError

log = logging.getLogger("latentwatch")

VALKEY = ("valkey-server", ">=8,<10")
OLDEST_MAJOR = 7
INDEX_SECONDS, DOWNLOAD_SECONDS = 120.0, 600.0


def installed_servers() -> Iterator[str]:
    """The servers on PATH that run and are new enough."""
    seen = set[Path]()
    for name in ("redis-server", "valkey-server"):
        for folder in os.get_exec_path():
            if (found := shutil.which(name, path=folder)) and Path(found).resolve() not in seen:
                seen.add(Path(found).resolve())
                if _major_version(found) >= OLDEST_MAJOR:
                    yield str(Path(found).absolute())
                else:
                    log.info("Passing over %s: it is not version %d or later", found, OLDEST_MAJOR)


def _major_version(server: str) -> int:
    try:
        output = subprocess.run([server, "--version"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return int(version[1]) if (version := re.search(rb"v=(\d+)", output)) else 0


def fetch_server(package: str, versions: str) -> str:
    """Install a server from conda-forge into the user's cache, once."""
    cache = platformdirs.user_cache_path("latentwatch", ensure_exists=True)
    lowest = versions.partition(",")[0].strip("<>=.*")
    prefix = cache / f"{package}-{lowest}"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            log.warning("Fetching %s from conda-forge into %s, once.", package, prefix)
            # Unlike a thread, a child process ends at once on Ctrl-C.
            arguments = [f"{package} {versions}", str(prefix), str(INDEX_SECONDS)]
            result = subprocess.run(
                [sys.executable, "-P", "-m", __name__, *arguments],
                capture_output=True,
                text=True,
                pass_fds=[lock.fileno()],
            )
            if result.returncode:
                raise LatentwatchError(
                    f"fetching {package} failed ({result.stdout.strip() or result.stderr[-300:]}); "
                    f"check the network and https_proxy, install {package}, or give --redis"
                )
            (prefix / "complete").touch()
    return str(prefix / "bin" / package)


async def _install(spec: str, prefix: Path, index_seconds: float) -> None:
    import rattler

    cache = prefix.parent
    async with asyncio.timeout(index_seconds):
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=cache / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
    async with asyncio.timeout(DOWNLOAD_SECONDS):
        await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(_install(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])))
    except Exception as error:  # rattler's errors share no narrower class
        print("it timed out" if isinstance(error, TimeoutError) else error)
        sys.exit(1)
