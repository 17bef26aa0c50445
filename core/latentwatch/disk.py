"""Write a file so that a failure never leaves half of it, or spoils the one it replaces."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from latentwatch.errors import LatentwatchError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a draft to write, which takes the place of `path` once the block has ended well."""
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
