"""Find the encoding of a text file."""

import io
from typing import IO

import charset_normalizer

HEAD = 2**18  # bytes in which the encoding and the layout are looked for

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "cp1252", "latin_1"]


class _Unclosing(io.TextIOWrapper):
    """Leaves its source open, because the source may be read a second time."""

    def close(self) -> None:
        pass


def decoded(source: IO[bytes]) -> IO[str] | None:
    """None if it is not text."""
    head = source.read(HEAD)
    source.seek(0)
    is_whole = b"\0" in head or len(head) < HEAD  # UTF-16 has zeros, and HEAD is even
    whole_characters = head if is_whole else head[: max(map(head.rfind, b"\r\n")) + 1] or head
    found = charset_normalizer.from_bytes(
        whole_characters, threshold=1, cp_isolation=_ENCODINGS
    ).best()
    if found is None or "\0" in str(found):
        return None
    return _Unclosing(source, found.encoding.replace("utf_8", "utf_8_sig"), "replace")
