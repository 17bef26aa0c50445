"""Keep accepted writes through a planned failover, for the service and the client alike.

`SENTINEL FAILOVER` promotes a replica while the old primary goes on taking writes for ten seconds,
and then discards them. So a write counts only when every live replica has it. When a replica
leaves, writers hold back and reconnect, until they reach a new primary or `HOLD_SECONDS` pass.
"""

from typing import Any

import msgspec

from latentwatch.streams.keys import Keys
from latentwatch.streams.scripts import named_call, read_reply, source

HOLD_SECONDS = 5  # Sentinel announces a promotion within about one
WAIT_MS = 500

_SCRIPT = source("latentwatch.streams", "replication")


class Primary(msgspec.Struct):
    server: str = ""  # its replication id
    replicas: int = 0  # live ones
    in_doubt: bool = False  # a replica has left, and may have been promoted


def check_primary(client: Any, keys: Keys, reconnected: bool = False, mark: bool = False) -> Any:
    """Call `lua/replication.lua`, which answers with a `Primary`, on any client or pipeline."""
    call = named_call(
        keys.named("state"), reconnected=reconnected, mark=mark, hold_ms=1000 * HOLD_SECONDS
    )
    return client.eval(_SCRIPT, len(call.keys), *call.keys, *call.args)


def wait_for_replicas(client: Any, keys: Keys, replicas: int) -> Any:
    """Wait for all earlier writes to be replicated. `is_replicated` reads the replies."""
    pipeline = client.pipeline(transaction=False)
    return check_primary(pipeline, keys, mark=True).wait(replicas, WAIT_MS).execute()


def is_replicated(replies: list[Any], server: str) -> bool:
    primary, acknowledged = read_reply(replies[0], Primary), replies[1]
    return primary.server == server and not primary.in_doubt and acknowledged >= primary.replicas
