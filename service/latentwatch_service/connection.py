"""Connect to Redis (alone, behind Sentinel or as a Cluster), and check that it is fit to use."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, cast
from urllib.parse import urlsplit

from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisClusterException, RedisError

from latentwatch.errors import LatentwatchError

log = logging.getLogger("latentwatch")

REDIS_ERRORS = (RedisError, RedisClusterException, OSError)
ASSUMED_MEMORY = 2**30  # of a Redis that has no limit, or does not tell

_URL_FORMS = (
    "use redis://[USER:PASSWORD@]HOST:PORT[/DB], rediss:// for TLS, "
    "redis+sentinel://HOST:PORT,HOST:PORT/NAME or redis+cluster://HOST:PORT,HOST:PORT"
)


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Redis]:
    async with AsyncExitStack() as stack:
        try:
            client = _client(url, stack)
        except (ValueError, TypeError):  # whose text may quote the password
            raise LatentwatchError(f"the Redis URL cannot be read; {_URL_FORMS}") from None
        stack.push_async_callback(client.aclose)
        for command in ("XREAD", "XRANGE", "XREVRANGE"):  # as lists, with no dict for each entry
            client.set_response_callback(command, lambda response, **_: response)
        yield client


def address(url: str) -> str:
    """Where Redis is, without the password."""
    return url.partition("://")[2].rpartition("@")[2].partition("?")[0]


def explain(error: Exception, url: str) -> LatentwatchError:
    if isinstance(error, AuthenticationError):
        remedy = "put the right user and password in the URL, as redis://USER:PASSWORD@HOST:PORT"
    else:
        remedy = "check that it runs and that --redis is right, or leave --redis out"
    return LatentwatchError(
        f"cannot use Redis at {address(url)}: {error}".rstrip(".") + f"; {remedy}"
    )


async def check_server(client: Redis) -> int:
    """Refuse a server that could lose records, and return the memory of one that will do."""
    await client.ping()
    try:
        if isinstance(client, RedisCluster):
            servers = [await client.info(target_nodes=node) for node in client.get_primaries()]
        else:
            servers = [await client.info()]
    except RedisError as error:
        log.warning("Cannot read Redis's eviction policy (%s); it must be noeviction.", error)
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


def _client(url: str, stack: AsyncExitStack) -> Redis:
    options: dict[str, Any] = {
        "protocol": 2,
        "retry": Retry(NoBackoff(), 0),  # a command whose reply was lost would run twice
        "socket_timeout": 5,
        "socket_connect_timeout": 2,
        "max_connections": 4096,
    }
    parts = urlsplit(url)
    scheme, _, topology = parts.scheme.partition("+")
    if not topology:
        return Redis.from_url(url, socket_read_size=2**20, **options)

    login, at, hosts = parts.netloc.rpartition("@")
    default_port = 26379 if topology == "sentinel" else 6379
    seeds = [urlsplit(f"//{host}") for host in hosts.split(",")]
    nodes = [(seed.hostname or "", seed.port or default_port) for seed in seeds]
    name, _, database = parts.path.strip("/").partition("/")
    options |= parse_url(f"{scheme}://{login}{at}/{database}?{parts.query}")
    options["ssl"] = options.pop("connection_class", None) is not None
    if topology == "cluster":
        cluster = RedisCluster(
            startup_nodes=[ClusterNode(*node) for node in nodes],
            require_full_coverage=False,
            dynamic_startup_nodes=False,
            **options,
        )
        return cast(Redis, cluster)  # it has every command used here
    if topology != "sentinel" or not name:
        raise ValueError
    own = {key: value for key, value in options.items() if key.startswith(("ssl", "retry"))}
    own |= {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    sentinel = Sentinel(nodes, sentinel_kwargs={"socket_timeout": 1, **own}, **options)
    for watcher in sentinel.sentinels:
        stack.push_async_callback(watcher.aclose)
    return cast(Redis, sentinel.master_for(name))
