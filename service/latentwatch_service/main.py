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

import uvicorn

from latentwatch.errors import LatentwatchError
from latentwatch.local import ADMIN_TOKEN, REDIS_URL
from latentwatch.model.model import Model
from latentwatch.streams import connect
from latentwatch_service import secret_files
from latentwatch_service.api.app import create_app
from latentwatch_service.api.auth import Authenticator
from latentwatch_service.config import Config
from latentwatch_service.outputs.webhook import Webhook
from latentwatch_service.startup import running

log = logging.getLogger("latentwatch")

GRACE_SECONDS = 10  # for requests in flight at a stop
KEEP_ALIVE_SECONDS = 75  # longer than a sender's minute, and than most proxies wait


def serve(config: Config) -> None:
    models = {name: Model.load(path, config.device) for name, path in config.models.items()}
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(config.host, config.port))
        authenticator = Authenticator(config.admin_token or _admin_token(config), config.api_token)
        if config.redis_url:
            url, replica = config.redis_url, secrets.token_hex(8)
        else:
            # The folder's lock admits one service, so its successor may take up its leases at once.
            url, replica = _start_private_redis(config, stack), "private"
        with asyncio.Runner(loop_factory=uvicorn.Config("").get_loop_factory()) as runner:
            runner.run(_run(config, models, url, replica, authenticator, listener))
    log.info("Stopped.")


async def _run(
    config: Config,
    models: Mapping[str, Model],
    url: str,
    replica: str,
    authenticator: Authenticator,
    listener: socket.socket,
) -> None:
    async with running(config, models, url, replica, _webhook(config)) as supervisors:
        server = uvicorn.Server(
            uvicorn.Config(
                create_app(supervisors, authenticator),
                interface="asgi3",
                http="httptools",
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
        )
        # uvicorn raises the signal again once it has stopped, which must not cut the rest short.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
        gc.freeze()  # what start-up made never becomes garbage, so no collection need visit it
        gc.set_threshold(20_000)  # a batch is thousands of short-lived lists, and none is a cycle
        host = f"[{config.host}]" if ":" in config.host else config.host
        address = f"http://{host}:{listener.getsockname()[1]}"
        log.info(
            "Listening on %s, with the dashboard there and the API at %s/docs", address, address
        )
        await server.serve([listener])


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
    if config.webhook_secret:
        return Webhook.of(config.webhook_url, config.webhook_secret)
    path, fresh = config.data_dir / "webhook-secret", base64.b64encode(secrets.token_bytes(32))
    log.info("The webhook's secret is in %s", path)
    return Webhook.of(
        config.webhook_url, secret_files.read_or_create(path, f"whsec_{fresh.decode()}")
    )


def _start_private_redis(config: Config, stack: ExitStack) -> str:
    if sys.platform == "win32":
        raise LatentwatchError("no Redis server is built for Windows; give one with --redis")
    from latentwatch_service.storage.private_redis import private_redis

    url = stack.enter_context(private_redis(config.data_dir))
    log.info(
        "A private Redis runs at %s. Connect with the URL in %s",
        *(connect.address(url), config.data_dir / REDIS_URL),
    )
    return url
