"""Control messages. They travel in the input streams, so they reach a worker in record order."""

from dataclasses import dataclass

import msgspec

from latentwatch.errors import LatentwatchError
from latentwatch_service.storage.settings import Settings

_RESET, _SETTINGS = PREFIXES = b"\x00LWR", b"\x00LWS"  # no JSON starts with a zero byte


@dataclass(frozen=True)
class ResetAsset:
    asset: str


Control = ResetAsset | Settings


def encode(message: Control) -> bytes:
    if isinstance(message, ResetAsset):
        return _RESET + message.asset.encode()
    return _SETTINGS + msgspec.json.encode(message)


def decode(body: bytes) -> Control:
    try:
        if body.startswith(_RESET):
            return ResetAsset(body.removeprefix(_RESET).decode())
        return msgspec.json.decode(body.removeprefix(_SETTINGS), type=Settings)
    except (ValueError, RecursionError) as error:
        raise LatentwatchError(f"the control message is damaged: {error}") from None
