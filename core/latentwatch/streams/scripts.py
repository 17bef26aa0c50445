"""Call Lua scripts with named keys and arguments. `lua/shared.lua` unpacks them."""

from collections.abc import Mapping, Sequence
from importlib import resources
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import msgspec

Reply = TypeVar("Reply")


class Call(NamedTuple):
    keys: list[str]
    args: list[bytes]


def source(package: str, name: str) -> str:
    """A script from a package's `lua` folder, with the shared code put in after its flags."""
    own, shared = (
        (resources.files(home) / "lua" / f"{file}.lua").read_text()
        for home, file in ((package, name), ("latentwatch.streams", "shared"))
    )
    return own.replace("\n", f"\n{shared}", 1)


def named_call(
    keys: Mapping[str, str | Sequence[str]], blobs: Mapping[str, Sequence[bytes]] = {}, **args: Any
) -> Call:
    """The script finds these as `key.NAME`, `blobs.NAME` and `arg.NAME`. None becomes nil."""
    header = {
        "keys": keys,
        "args": {name: value for name, value in args.items() if value is not None},
        "blobs": [{"name": name, "count": len(own)} for name, own in blobs.items()],
    }
    declared = chain.from_iterable([x] if isinstance(x, str) else x for x in keys.values())
    return Call(list(declared), [msgspec.json.encode(header), *chain.from_iterable(blobs.values())])


def read_reply(reply: bytes, kind: type[Reply]) -> Reply:
    return msgspec.json.decode(reply.decode(errors="replace"), type=kind)
