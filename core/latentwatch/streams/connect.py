"""Make a Redis client from a URL: for one server, for Sentinel or for a Cluster."""

from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

from latentwatch.errors import LatentwatchError

REDIS_ERRORS = (RedisError, RedisClusterException, OSError)

_URL_FORMS = (
    "use redis://[USER:PASSWORD@]HOST:PORT[/DB], rediss:// for TLS, "
    "redis+sentinel://HOST:PORT,HOST:PORT/NAME or redis+cluster://HOST:PORT,HOST:PORT"
)
# The options of a URL that are passed on, besides those that start with ssl_.
_OPTIONS = (
    *("db", "username", "password", "sentinel_username", "sentinel_password", "client_name"),
    *("socket_timeout", "socket_connect_timeout", "socket_keepalive", "health_check_interval"),
)
# A URL that is shared with other programs may have these. The code relies on its own values.
_IGNORED_OPTIONS = (
    *("protocol", "legacy_responses", "decode_responses", "encoding", "encoding_errors"),
    *("retry_on_timeout", "retry_on_error", "max_connections", "socket_read_size"),
)
_MIN_SOCKET_TIMEOUT = 2  # seconds; reads block for up to one


def make_clients(url: str, library: Any) -> list[Any]:
    """The client, then any others to close with it. `library` is `redis` or `redis.asyncio`."""
    try:
        return _make_clients(_with_usable_options(url), library)
    except (ValueError, TypeError):  # their message may contain the password
        raise LatentwatchError(f"the Redis URL cannot be read; {_URL_FORMS}") from None


def address(url: str) -> str:
    """The URL's host, port and path, without the credentials."""
    return url.partition("://")[2].rpartition("@")[2].partition("?")[0]


def _with_usable_options(url: str) -> str:
    base, _, query = url.partition("?")
    options = {name: value for name, value in parse_qsl(query) if name not in _IGNORED_OPTIONS}
    if any(name not in _OPTIONS and not name.startswith("ssl_") for name in options):
        raise LatentwatchError(  # the name may be part of a password that was not escaped
            f"the Redis URL has an unknown option; use only {', '.join(_OPTIONS)} and ssl_..."
        )
    if float(options.get("socket_timeout", "inf")) < _MIN_SOCKET_TIMEOUT:
        raise LatentwatchError(
            f"the Redis URL's socket_timeout would cut reads short; use {_MIN_SOCKET_TIMEOUT} "
            "seconds or more, or leave it out"
        )
    return f"{base}?{urlencode(options)}"


def _checked(client: Any) -> Any:
    """A pool would find an option that its connections do not take only at the first command."""
    client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)
    return client


def _make_clients(url: str, library: Any) -> list[Any]:
    options: dict[str, Any] = {
        "protocol": 2,
        # After a lost reply, a retry would run the command twice.
        "retry": library.retry.Retry(NoBackoff(), 0),
        "socket_timeout": 5,
        "socket_connect_timeout": 2,
        "max_connections": 4096,
    }
    parts = urlsplit(url)
    scheme, _, topology = parts.scheme.partition("+")
    if not topology:
        return [_checked(library.Redis.from_url(url, socket_read_size=2**20, **options))]

    login, at, hosts = parts.netloc.rpartition("@")
    default_port = 26379 if topology == "sentinel" else 6379
    seeds = [urlsplit(f"//{host}") for host in hosts.split(",")]
    nodes = [(seed.hostname or "", seed.port or default_port) for seed in seeds]
    name, _, database = parts.path.strip("/").partition("/")
    options |= library.connection.parse_url(f"{scheme}://{login}{at}/{database}?{parts.query}")
    options["ssl"] = options.pop("connection_class", None) is not None
    if topology == "cluster":
        options["startup_nodes"] = [library.cluster.ClusterNode(*node) for node in nodes]
        options |= {"require_full_coverage": False, "dynamic_startup_nodes": False}
        return [library.RedisCluster(**options)]
    if topology != "sentinel" or not name:
        raise ValueError
    own = {key: value for key, value in options.items() if key.startswith(("ssl", "retry"))}
    own |= {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    sentinel = library.Sentinel(nodes, sentinel_kwargs={"socket_timeout": 1, **own}, **options)
    # Until a failover ends, the Sentinel that leads it still names the old primary.
    is_up = sentinel.check_master_state
    sentinel.check_master_state = lambda state, name: (
        is_up(state, name) and "failover_in_progress" not in state["flags"]
    )
    return [_checked(sentinel.master_for(name)), *sentinel.sentinels]
