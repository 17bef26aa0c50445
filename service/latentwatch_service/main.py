"""Run one replica, from loading its models to a clean stop."""

import asyncio
import base64
import gc
import logging
import secrets
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import product

import uvicorn

from latentwatch.errors import LatentwatchError
from latentwatch.local import ADMIN_TOKEN, REDIS_URL
from latentwatch.model.model import Model
from latentwatch.streams import connect
from latentwatch_service import secret_files
from latentwatch_service.api.app import create_app
from latentwatch_service.api.auth import Authenticator
from latentwatch_service.api.connections import KEEP_ALIVE_SECONDS, Connections
from latentwatch_service.config import Config
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.outputs.webhook import Webhook
from latentwatch_service.startup import running
from latentwatch_service.storage.append_only import Repair
from latentwatch_service.worker.supervisor import Supervisor

log = logging.getLogger("latentwatch")

GRACE_SECONDS = 10  # for requests in flight at a stop


def serve(config: Config) -> None:
    models = {name: Model.load(path, config.device) for name, path in config.models.items()}
    repairs: list[Repair] = []
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(config.host, config.port))
        authenticator = Authenticator(config.admin_token or _admin_token(config), config.api_token)
        if config.redis_url:
            url, replica = config.redis_url, secrets.token_hex(8)
        else:
            # The folder's lock admits one service, so a restart may take its leases at once.
            url, replica = _start_private_redis(config, stack, repairs), "private"

        async def run() -> None:
            async with running(config, models, url, replica, _webhook(config)) as supervisors:
                for supervisor, repair in product(supervisors.values(), repairs):
                    supervisor.detector.problems.count(Kind.redis_repaired, *repair)
                await _serve_http(supervisors, authenticator, config.host, listener)

        with asyncio.Runner(loop_factory=uvicorn.Config("").get_loop_factory()) as runner:
            runner.run(run())
    log.info("Stopped.")


async def _serve_http(
    supervisors: Mapping[str, Supervisor],
    authenticator: Authenticator,
    host: str,
    listener: socket.socket,
) -> None:
    def count_dropped(why: str) -> None:
        for supervisor in supervisors.values():  # a connection belongs to no one detector
            text = f"connection(s) were closed; the last {why}"
            supervisor.detector.problems.count(Kind.connections_dropped, 1, text)

    connections = Connections(count_dropped)
    settings = uvicorn.Config(
        create_app(supervisors, authenticator),
        http=connections.protocol,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    server = uvicorn.Server(settings)
    # uvicorn raises the signal again once it has stopped, which must not cut the rest short.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
    gc.freeze()  # objects from start-up never become garbage, so collections can skip them
    gc.set_threshold(20_000)  # a batch is thousands of short-lived lists, and none is a cycle
    address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    log.info("Listening on %s, with the dashboard there and the API at %s/docs", address, address)
    sweeper = asyncio.create_task(connections.close_stalled())
    try:
        await server.serve([listener])
    finally:
        sweeper.cancel()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise LatentwatchError(
            f"cannot listen on {host} port {port}: {cause}; choose another --port or --host"
        ) from None


def _admin_token(config: Config) -> str:
    path = config.data_dir / ADMIN_TOKEN
    token = secret_files.read_or_create(path, secrets.token_hex(24))
    log.info("The admin token is in %s", path)
    return token


def _webhook(config: Config) -> Webhook | None:
    if not config.webhook_url:
        return None
    if not (secret := config.webhook_secret):
        path, fresh = config.data_dir / "webhook-secret", base64.b64encode(secrets.token_bytes(32))
        secret = secret_files.read_or_create(path, f"whsec_{fresh.decode()}")
        log.info("The webhook's secret is in %s", path)
    return Webhook.of(config.webhook_url, secret)


def _start_private_redis(config: Config, stack: ExitStack, repairs: list[Repair]) -> str:
    if sys.platform == "win32":
        raise LatentwatchError("no Redis server is built for Windows; give one with --redis")
    from latentwatch_service.storage.private_redis import private_redis

    url = stack.enter_context(private_redis(config.data_dir, repairs.append))
    address, path = connect.address(url), config.data_dir / REDIS_URL
    log.info("A private Redis runs at %s. Connect with the URL in %s", address, path)
    return url
