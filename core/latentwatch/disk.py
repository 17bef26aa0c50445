"""Atomic file writes."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from latentwatch.errors import LatentwatchError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the `with` block succeeds."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise LatentwatchError(
            f"cannot write {path}: {error.strerror or error}; choose another path"
        ) from None
