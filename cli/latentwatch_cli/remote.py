"""The commands that talk to a running service."""

import json
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from latentwatch.errors import LatentwatchError
from latentwatch_cli.options import (
    AdminToken,
    ApiToken,
    Data,
    DataDir,
    DateOrder,
    Port,
    rule_values,
    setting,
)

if TYPE_CHECKING:
    from latentwatch.client.client import Client

Url = Annotated[str | None, setting("URL", "The service. Default: --port on this machine.")]
Detector = Annotated[str | None, setting("DETECTOR", "Needed if several are served.")]
AsJson = Annotated[bool, setting("JSON", "Print one JSON object a line.", "--json")]


def connect(
    url: str | None,
    port: int,
    detector: str | None,
    api_token: str | None,
    admin_token: str | None = None,
    data_dir: Path | None = None,
) -> "Client":
    from latentwatch.client.client import Client

    return Client(
        url or f"http://127.0.0.1:{port}",
        detector=detector,
        api_token=api_token,
        admin_token=admin_token,
        data_dir=data_dir,
    )


def send(
    data: Data,
    date_order: DateOrder = None,
    url: Url = None,
    port: Port = 8000,
    detector: Detector = None,
    api_token: ApiToken = None,
) -> None:
    """Send the rows of files to a service."""
    from latentwatch.tables.reader import Reader
    from latentwatch_cli import terminal

    with connect(url, port, detector, api_token) as client:
        reader = Reader(client.columns(), date_order)
        sent = client.send(reader.pieces(data))
    reader.notices.log()
    missing = Counter(chain.from_iterable(sent.missing.values()))
    terminal.show_missing_and_rejected(len(sent.rejected), sent.rejected, missing)
    if not sent.accepted:
        raise LatentwatchError("no row was accepted; fix the file and send it again")
    print(f"{sent.accepted:,} records accepted.")


def tail(
    last: Annotated[int, setting("LAST", "How many earlier events to show.", "--last", "-n")] = 10,
    everything: Annotated[bool, setting("ALL", "Show all the earlier events.", "--all")] = False,
    follow: Annotated[bool, setting("FOLLOW", "Wait for new events.")] = True,
    incidents: Annotated[
        bool, setting("INCIDENTS", "Show incidents instead.", "--incidents")
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
    port: Port = 8000,
    detector: Detector = None,
    api_token: ApiToken = None,
) -> None:
    """Show flagged records as they come."""
    from latentwatch_cli import terminal

    with connect(url, port, detector, api_token) as client:
        read, line = (
            (client.incidents, terminal.incident_line)
            if incidents
            else (client.events, terminal.event_line)
        )
        for entry in read(last=None if everything else last, follow=follow):
            print(json.dumps(entry) if as_json else line(entry), flush=True)


def threshold(
    value: Annotated[float | None, Argument(help="The new threshold.")] = None,
    false_alarm_rate: Annotated[
        float | None, setting("FALSE_ALARM_RATE", "Set it to flag this share of normal records.")
    ] = None,
    url: Url = None,
    port: Port = 8000,
    detector: Detector = None,
    api_token: ApiToken = None,
    admin_token: AdminToken = None,
    data_dir: DataDir = None,
) -> None:
    """Print a service's threshold, or change it."""
    with connect(url, port, detector, api_token, admin_token, data_dir) as client:
        if value is None and false_alarm_rate is None:
            print(client.threshold())
        else:
            print(client.set_threshold(value, false_alarm_rate=false_alarm_rate))


def status(
    url: Url = None, port: Port = 8000, detector: Detector = None, api_token: ApiToken = None
) -> None:
    """Print a service's model, device, totals and backlog, as JSON."""
    with connect(url, port, detector, api_token) as client:
        print(json.dumps(client.status(), indent=2))


def rules(
    changes: Annotated[
        list[str] | None, Argument(metavar="[RULE=VALUE]...", help="Such as on_delay=5.")
    ] = None,
    url: Url = None,
    port: Port = 8000,
    detector: Detector = None,
    admin_token: AdminToken = None,
    data_dir: DataDir = None,
) -> None:
    """Print a service's incident rules, or change some."""
    with connect(url, port, detector, None, admin_token, data_dir) as client:
        print(json.dumps(client.set_rules(**rule_values(changes)), indent=2))


def dead_letters(
    resend: Annotated[
        bool, setting("RESEND", "Send again those that the active model can score.", "--resend")
    ] = False,
    url: Url = None,
    port: Port = 8000,
    detector: Detector = None,
    api_token: ApiToken = None,
    admin_token: AdminToken = None,
    data_dir: DataDir = None,
) -> None:
    """List the stream input that could not be scored, one JSON object a line."""
    with connect(url, port, detector, api_token, admin_token, data_dir) as client:
        if resend:
            counts = client.resend_dead_letters()
            print(f"{counts['resent']:,} sent again; {counts['kept']:,} still cannot be scored.")
        else:
            for letter in client.dead_letters():
                print(json.dumps(letter))
