"""Find out whether Redis can be written, and if not, why."""

import math
import shutil
from contextlib import suppress
from pathlib import Path

from redis import exceptions

from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch.streams.scripts import named_call
from latentwatch_service.monitoring.problems import Problems
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.storage import failover
from latentwatch_service.storage.connection import reconnect
from latentwatch_service.storage.store import Store

LOW_MEMORY_PERCENT = 90  # in use; a large request is refused before a small one is
LOW_DISK_MIB = 256  # free
LARGEST_WRITE_MIB = 64

_KINDS = (
    Kind.redis_unreachable,
    Kind.redis_read_only,
    Kind.redis_full,
    Kind.disk_full,
    Kind.redis_refuses,
)
_DISK_FULL = "the disk that holds the private Redis's data is full"
_private_folder: Path | None = None


def watch_disk(folder: Path | None) -> None:
    """Name the private Redis's folder. That Redis cannot report a full disk, because it exits."""
    global _private_folder
    _private_folder = folder


def diagnose(error: Exception) -> tuple[Kind, str]:
    """The kind of problem that one of `REDIS_ERRORS` shows, and a sentence that names the cause."""
    text = str(error).partition(" script: ")[0].rstrip(".")
    was_demoted = text.startswith("UNBLOCKED") and "replica" in text  # during a blocking read
    if isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError) or was_demoted:
        return Kind.redis_read_only, "Redis is a read-only replica, not the primary"
    if isinstance(error, exceptions.OutOfMemoryError):
        return Kind.redis_full, "Redis is full: it has reached its maxmemory"
    if "MISCONF" in text:
        reason = "a snapshot failed" if "RDB" in text else text.rpartition(": ")[2]
        return Kind.disk_full, f"Redis cannot write to its disk ({reason})"
    if isinstance(error, failover.UnconfirmedError):
        return Kind.redis_refuses, text
    if isinstance(error, exceptions.ResponseError | exceptions.AuthenticationError):
        return Kind.redis_refuses, f"Redis refuses a command ({text})"
    if _free_mib() < LARGEST_WRITE_MIB:
        return Kind.disk_full, _DISK_FULL
    return Kind.redis_unreachable, f"Redis is unreachable ({text or 'it did not answer in time'})"


async def check_redis(store: Store, problems: Problems) -> str | None:
    """Raise or resolve the problems with Redis. Returns the cause, if records cannot be stored."""
    found, cause = {}, None
    if (free := _free_mib()) < 1:  # Redis may be up, but only until its next write
        found[Kind.disk_full] = cause = _DISK_FULL
    elif free < LOW_DISK_MIB:
        found[Kind.disk_full] = f"the disk that holds the private Redis has {free:.0f} MiB left"
    try:
        if (used := await _probe(store)) >= LOW_MEMORY_PERCENT:
            found[Kind.redis_full] = f"Redis is nearly full: it uses {used}% of its maxmemory"
    except REDIS_ERRORS as error:
        kind, cause = diagnose(error)
        found[kind] = cause
    for kind in _KINDS:
        if kind in found:
            problems.report(kind, found[kind])
        else:
            problems.resolve(kind)
    problems.redis_is_failing = cause is not None
    return cause


async def _probe(store: Store) -> int:
    """Try a write. Returns the percentage of Redis's memory that is in use."""
    try:
        await failover.find_primary(store)
    except (exceptions.ReadOnlyError, exceptions.MasterDownError):
        await reconnect(store.redis)
        await failover.find_primary(store)
    call = named_call(store.keys.named("state"), max_backlog=store.max_backlog)
    return int(await store.run("probe", call))


def _free_mib() -> float:
    with suppress(OSError):
        if _private_folder:
            return shutil.disk_usage(_private_folder).free / 2**20
    return math.inf
