"""The commands that talk to a running service."""

import json
import sys
from collections import Counter
from datetime import timedelta
from itertools import chain
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from latentwatch.errors import LatentwatchError
from latentwatch_cli.connection import ADMIN, API, with_client
from latentwatch_cli.options import Data, DateOrder, TimeZone, rule_values, setting

if TYPE_CHECKING:
    import polars as pl

    from latentwatch.client.client import Client, Sent
    from latentwatch.columns import Columns

AsJson = Annotated[bool, setting("JSON", "Print one JSON object a line.", "--json")]


@with_client(API)
def send(
    client: "Client",
    data: Data,
    date_order: DateOrder = None,
    time_zone: TimeZone = None,
    pace: Annotated[
        float | None,
        Option(help="Send the rows in time order, this many times as fast as they happened."),
    ] = None,
) -> None:
    """Send the rows of files to a service."""
    from latentwatch.tables.reader import Reader
    from latentwatch_cli import terminal

    if pace is not None:
        check_pace(pace)
    reader = Reader(columns := client.columns(), date_order, time_zone=time_zone)
    if pace is None:
        sent = client.send(reader.pieces(data))
        reader.notices.log()
    else:
        sent = _send_paced(client, reader.read(data), columns, pace)
    missing = Counter(chain.from_iterable(sent.missing.values()))
    terminal.show_missing_and_rejected(len(sent.rejected), sent.rejected, missing)
    if not sent.accepted:
        raise LatentwatchError("no row was accepted; fix the file and send it again")
    print(f"{sent.accepted:,} records accepted.")


def check_pace(pace: float) -> None:
    if not pace > 0:
        raise LatentwatchError("--pace must be above 0; 1 is real time, and 60 a minute a second")


def _send_paced(client: "Client", table: "pl.DataFrame", columns: "Columns", pace: float) -> "Sent":
    import numpy as np
    import polars as pl

    from latentwatch.client.pacing import paced
    from latentwatch.formats.frame import seconds

    # A row whose time cannot be read stays behind the row before it.
    known = pl.Series(seconds(table, columns), nan_to_null=True)
    if known.null_count() == len(known):
        raise LatentwatchError("--pace needs the rows' times, and the data has none; leave it out")
    times = known.forward_fill().backward_fill().to_numpy()
    order = np.argsort(times, kind="stable")
    duration = timedelta(seconds=round(min(np.ptp(times) / pace, 1e12)))
    print(f"Sending {len(table):,} records will take {duration}.", file=sys.stderr)
    sent = client.send(table[order[rows]] for rows in paced(times[order], pace))
    sent.rejected = {int(order[row]): reason for row, reason in sent.rejected.items()}
    return sent


@with_client(API)
def tail(
    client: "Client",
    last: Annotated[int, setting("LAST", "How many earlier events to show.", "--last", "-n")] = 10,
    everything: Annotated[bool, setting("ALL", "Show all the earlier events.", "--all")] = False,
    follow: Annotated[bool, setting("FOLLOW", "Wait for new events.")] = True,
    incidents: Annotated[
        bool, setting("INCIDENTS", "Show incidents instead.", "--incidents")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show flagged records as they come."""
    from latentwatch_cli import terminal

    read = client.incidents if incidents else client.events
    line = terminal.incident_line if incidents else terminal.event_line
    for entry in read(last=None if everything else last, follow=follow):
        print(json.dumps(entry) if as_json else line(entry), flush=True)


@with_client(API + ADMIN)
def threshold(
    client: "Client",
    value: Annotated[float | None, Argument(help="The new threshold.")] = None,
    false_alarm_rate: Annotated[
        float | None, setting("FALSE_ALARM_RATE", "Set it to flag this share of normal records.")
    ] = None,
) -> None:
    """Print a service's threshold, or change it."""
    if value is None and false_alarm_rate is None:
        print(client.threshold())
    else:
        print(client.set_threshold(value, false_alarm_rate=false_alarm_rate))


@with_client(API)
def status(client: "Client") -> None:
    """Print a service's model, device, totals and backlog, as JSON."""
    print(json.dumps(client.status(), indent=2))


@with_client(ADMIN)
def rules(
    client: "Client",
    changes: Annotated[
        list[str] | None, Argument(metavar="[RULE=VALUE]...", help="Such as on_delay=5.")
    ] = None,
) -> None:
    """Print a service's incident rules, or change some."""
    print(json.dumps(client.set_rules(**rule_values(changes)), indent=2))


@with_client(API + ADMIN)
def dead_letters(
    client: "Client",
    resend: Annotated[
        bool, setting("RESEND", "Send again those that the active model can score.", "--resend")
    ] = False,
) -> None:
    """List the stream input that could not be scored, one JSON object a line."""
    if resend:
        counts = client.resend_dead_letters()
        print(f"{counts['resent']:,} sent again; {counts['kept']:,} still cannot be scored.")
    else:
        for letter in client.dead_letters():
            print(json.dumps(letter))


@with_client(ADMIN)
def groups(
    client: "Client",
    remove: Annotated[str | None, Option(metavar="NAME", help="Remove this group.")] = None,
) -> None:
    """List the consumer groups of the output, or remove one that is no longer read."""
    if remove is not None:
        client.remove_group(remove)
    for group in client.groups():
        print(json.dumps(group))
