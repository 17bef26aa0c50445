"""Secrets that are generated once into the data folder, readable by their owner alone."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from latentwatch.errors import LatentwatchError


def read_or_create(path: Path, first_value: str) -> str:
    """Read a secret, first creating its file with `first_value`. Safe if replicas race."""
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # mode 0600
                print(first_value, file=draft, flush=True)
                os.fsync(draft)
                with suppress(FileExistsError):
                    os.link(draft.name, path)
        value = path.read_text().strip()
    except OSError as error:
        message = f"cannot use {path}: {error.strerror}; choose another --data-dir"
        raise LatentwatchError(message) from None
    if not value:
        raise LatentwatchError(f"{path} is empty; delete it, and a new one is made")
    return value
