"""The connection options of the commands that talk to a running service."""

from collections.abc import Callable
from inspect import Signature, signature
from typing import TYPE_CHECKING, Annotated, Any

from latentwatch_cli.options import AdminToken, ApiToken, DataDir, Port, setting

if TYPE_CHECKING:
    from latentwatch.client.client import Client

Url = Annotated[str | None, setting("URL", "The service. Default: --port on this machine.")]
Command = Callable[..., None]

API, ADMIN = ("api_token",), ("admin_token", "data_dir")


def connect(
    url: Url = None,
    port: Port = 8000,
    detector: Annotated[str | None, setting("DETECTOR", "Needed if several are served.")] = None,
    api_token: ApiToken = None,
    admin_token: AdminToken = None,
    data_dir: DataDir = None,
) -> "Client":
    from latentwatch.client.client import Client

    url = url or f"http://127.0.0.1:{port}"
    return Client(
        url, detector=detector, api_token=api_token, admin_token=admin_token, data_dir=data_dir
    )


def with_client(credentials: tuple[str, ...]) -> Callable[[Command], Command]:
    """Add the options of `connect` to a command, and pass the client as its first argument."""
    names = ("url", "port", "detector", *credentials)

    def decorate(command: Command) -> Command:
        def run(**options: Any) -> None:
            with connect(**{name: options.pop(name) for name in names}) as client:
                command(client, **options)

        # Typer builds a command from the function's name, docstring and signature.
        _, *own = signature(command).parameters.values()
        shared = [signature(connect).parameters[name] for name in names]
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__signature__ = Signature(own + shared)  # type: ignore[attr-defined]
        return run

    return decorate
