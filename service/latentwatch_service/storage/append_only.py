"""Inspect and repair the append-only files of a Redis that is not running."""

import mmap
import os
import re
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from latentwatch.errors import LatentwatchError

_FOLDER = "appendonlydir"
_LAST_SHARED_FORMAT = b"REDIS0011"  # the last snapshot format that Redis and Valkey share


class Repair(NamedTuple):
    dropped: int  # bytes
    text: str  # follows that number


def snapshot_format(home: Path) -> bytes | None:
    """The header of the base file, such as b"VALKEY080", if it is a binary snapshot."""
    for base in _listed(home, "b"):
        if base.suffix == ".rdb":
            with base.open("rb") as file:
                return file.read(9)
    return None


def needs_recent_redis(header: bytes) -> bool:
    return header.startswith(b"REDIS") and header > _LAST_SHARED_FORMAT


def cut_zero_tail(home: Path) -> Repair | None:
    """Remove the zeros that a power cut leaves where the disk had not yet written the data.

    Redis refuses a file that ends in them, but itself drops a command that is merely cut short.
    """
    path = next(reversed(_listed(home, "i")), None)
    if path is None or not (size := path.stat().st_size):
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content[-1]:
            return None
        last_line = content.rfind(b"\r\n")
    length = last_line + 2 if last_line >= 0 else 0
    copy = home / f"{path.name}.damaged-{time.time_ns() // 10**6}"
    try:
        shutil.copyfile(path, copy)
        with copy.open("rb") as file:
            os.fsync(file.fileno())
        os.truncate(path, length)
    except OSError as error:
        copy.unlink(missing_ok=True)
        raise LatentwatchError(
            f"{path} is damaged, and cannot be copied for its repair ({error.strerror}); "
            f"free {size:,} bytes on that disk"
        ) from None
    return Repair(
        size - length,
        "damaged bytes were cut from the end of the private Redis's append-only file, as after "
        f"a power cut. The damaged file is kept as {copy}",
    )


def _listed(home: Path, kind: str) -> list[Path]:
    """The files of a kind in Redis's manifest, oldest first: "b" is base, "i" incremental."""
    manifest = home / _FOLDER / "appendonly.aof.manifest"
    text = manifest.read_text(errors="replace") if manifest.exists() else ""
    names = re.findall(rf"(?m)^file (\S+) seq \d+ type {kind}\b", text)
    return [path for name in names if (path := home / _FOLDER / name).exists()]
