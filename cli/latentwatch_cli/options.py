"""Options that several commands share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from latentwatch.errors import LatentwatchError


def setting(variable: str, meaning: str, *names: str, **details: Any) -> Any:
    """An option that can also be set by an environment variable."""
    return typer.Option(*names, envvar=f"LATENTWATCH_{variable}", help=meaning, **details)


Data = Annotated[list[Path], typer.Argument(help="CSV, xlsx, Parquet or JSON Lines; or a folder.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The .csv or .parquet file to write.")]
DateOrder = Annotated[
    Literal["dmy", "mdy", "ymd"] | None,
    setting("DATE_ORDER", "For dates that could be read two ways."),
]
TimeZone = Annotated[
    str | None,
    setting(
        "TIME_ZONE",
        "Of times with no offset, such as Europe/Berlin. Default: the model's, or else UTC.",
        metavar="ZONE",
    ),
]
Device = Annotated[Literal["auto", "cuda", "cpu"], setting("DEVICE", "auto uses CUDA if it loads.")]
DataDir = Annotated[
    Path | None,
    setting(
        "DATA_DIR", "Holds the admin token and the private Redis. Default: the user's data folder."
    ),
]
Port = Annotated[int, setting("HTTP_PORT", "The service's port.", min=0, max=65535)]
AdminToken = Annotated[
    str | None, setting("ADMIN_TOKEN", "For the admin routes. Default: the one in the data folder.")
]
ApiToken = Annotated[
    str | None, setting("API_TOKEN", "For records, events and status. Needed beyond loopback.")
]


def whole_numbers(text: str | None, option: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(",")) if text else ()
    except ValueError:
        raise LatentwatchError(f"{option} takes whole numbers, such as 2,8; not {text!r}") from None


def rule_values(texts: list[str] | None) -> dict[str, Any]:
    try:
        pairs = (text.split("=") for text in texts or ())
        return {name.replace("-", "_"): json.loads(value) for name, value in pairs}
    except ValueError:
        raise LatentwatchError("write each rule as NAME=NUMBER, such as on_delay=5") from None


def check_overwrite(output: Path, *inputs: Path) -> None:
    """Reject an output path that is a folder or one of the inputs."""
    if output.is_dir():
        raise LatentwatchError(f"{output} is a folder; name a file to write")
    if any(output.resolve() == path.resolve() for path in inputs):
        raise LatentwatchError(f"{output} is also an input; name another file to write")


@contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Turn a failed import into a message that says to install this extra of the package."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        raise LatentwatchError(
            f"this needs {package}, from latentwatch's `{name}` extra; "
            f"in the project's folder, run: pip install '.[{name}]'"
        ) from None
