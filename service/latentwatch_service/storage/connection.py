"""Connect to Redis, and check its version and settings."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import redis.asyncio
from redis.asyncio import Redis, RedisCluster
from redis.exceptions import AuthenticationError, RedisError

from latentwatch.errors import LatentwatchError
from latentwatch.streams.connect import address, make_clients

log = logging.getLogger("latentwatch")

ASSUMED_MEMORY = 2**30  # of a Redis that has no limit, or does not tell


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Redis]:
    async with AsyncExitStack() as stack:
        clients = make_clients(url, redis.asyncio)
        for client in clients:
            stack.push_async_callback(client.aclose)
        for command in ("XREAD", "XRANGE", "XREVRANGE"):  # as lists, with no dict for each entry
            clients[0].set_response_callback(command, lambda response, **_: response)
        yield clients[0]


async def reconnect(client: Redis) -> None:
    """Drop the pooled connections, because the address may now lead to another server."""
    if pool := getattr(client, "connection_pool", None):  # a Cluster redirects instead
        await pool.update_active_connections_for_reconnect()
        async with pool._lock:  # or a command could take a connection that is about to close
            await pool.disconnect(inuse_connections=False)


def explain(error: Exception, url: str) -> LatentwatchError:
    if isinstance(error, AuthenticationError):
        remedy = "put the right user and password in the URL, as redis://USER:PASSWORD@HOST:PORT"
    else:
        remedy = "check that it runs and that --redis is right, or leave --redis out"
    return LatentwatchError(
        f"cannot use Redis at {address(url)}: {error}".rstrip(".") + f"; {remedy}"
    )


async def check_server(client: Redis) -> int:
    """Reject a server that is too old or could evict records. Returns its memory limit."""
    await client.ping()
    try:
        if isinstance(client, RedisCluster):
            servers = [await client.info(target_nodes=node) for node in client.get_primaries()]
        else:
            servers = [await client.info()]
    except RedisError as error:
        log.warning("Cannot read Redis's eviction policy (%s); it must be noeviction.", error)
        log.warning("Without the right to INFO, a planned failover can lose accepted records.")
        return ASSUMED_MEMORY
    for info in servers:
        version, policy = str(info["redis_version"]), info.get("maxmemory_policy", "")
        if int(version.partition(".")[0]) < 7:
            raise LatentwatchError(f"Redis {version} is too old; use Redis 7.0 or later, or Valkey")
        if policy.startswith("allkeys"):
            raise LatentwatchError(
                f"Redis has maxmemory-policy {policy}, which can delete a whole stream of "
                "records; set it to noeviction"
            )
    if not all(info.get("aof_enabled", 1) for info in servers):
        log.warning("Redis has appendonly off: a crash of Redis loses records that were accepted.")
    return min(int(info.get("maxmemory") or ASSUMED_MEMORY) for info in servers)
