"""Read an OPC UA server through one subscription, which is resumed after a break if it can be."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from asyncua import ua
from asyncua.ua.attribute_ids import AttributeIds
from asyncua.ua.uaerrors import BadMessageNotAvailable, BadSubscriptionIdInvalid

from latentwatch.connectors.address import Address, UnreachableError
from latentwatch.connectors.connector import Connector, default_name
from latentwatch.connectors.opcua.changes import Changes
from latentwatch.connectors.opcua.nodes import Tag
from latentwatch.connectors.opcua.session import (
    SESSION_SECONDS,
    TIMEOUT_SECONDS,
    Session,
    open_session,
)
from latentwatch.connectors.report import Count
from latentwatch.connectors.spool import Marks
from latentwatch.errors import LatentwatchError

PUBLISHING_MILLISECONDS = 100
KEEP_ALIVE_COUNT = 3  # publishing intervals after which a server with no changes says so
MAX_SAMPLING_SECONDS = 5.0
QUEUE_SIZE = 1000  # changes that the server is asked to keep for each node
NOTIFICATIONS_PER_MESSAGE = 10_000
NODES_PER_CALL = 500
RETRY_NODES_SECONDS = 5.0
SHOWN_NODES = 10


class OpcUaSource:
    """`folder` holds the certificates."""

    def __init__(
        self, connector: Connector, address: Address, tags: Sequence[Tag], folder: Path
    ) -> None:
        self._connector, self._address, self._tags, self._folder = connector, address, tags, folder
        self._changes, self._mapping = Changes(connector, tags), default_name(tags)
        saved = connector.spool.marks("subscription")
        self._id: int = saved.get("id", 0)
        self._sequence: int = saved.get("sequence", 0)  # of the last message that was stored
        self._is_ours = saved.get("mapping") == self._mapping
        self._refused: dict[int, str] = saved.get("refused", {})  # the reason, by tag
        self._silence: float = saved.get("silence", TIMEOUT_SECONDS)  # the most that is healthy
        self._heard = 0.0
        self._failure: Exception | None = None

    def read(self) -> None:
        """Read until the connector stops, or the connection is lost."""
        asyncio.run(self._read())

    async def _read(self) -> None:
        connector, self._failure = self._connector, None
        state = connector.spool.path.with_name("session.json")
        async with open_session(self._address, self._folder, state) as session:
            if not (session.is_resumed and await self._resume(session)):
                await self._subscribe(session)
            self._heard = retried = time.monotonic()
            self._show_refused()
            security = session.endpoint.SecurityMode.name.rstrip("_")
            connector.connected(
                f"Subscribed to {len(self._tags) - len(self._refused):,} nodes at {self._address} "
                f"(security: {security}).",
                exposes_password=bool(self._address.password) and security == "None",
            )
            while not connector.stop.is_set():
                await asyncio.sleep(0.1)
                if self._failure:
                    raise self._failure
                if time.monotonic() - self._heard > self._silence:
                    raise UnreachableError(f"{self._address} has stopped answering")
                if self._refused and time.monotonic() - retried > RETRY_NODES_SECONDS:
                    await self._monitor(session, list(self._refused))
                    self._show_refused()
                    retried = time.monotonic()

    async def _resume(self, session: Session) -> bool:
        """Fetch what the server has sent but the spool lacks, and go on with the subscription."""
        server = session.uaclient.session
        if not self._is_ours:
            if self._id:
                await server.delete_subscriptions([self._id])
            return False
        self._changes.restart(is_resumed=True)
        try:
            with suppress(BadMessageNotAvailable):
                while (
                    message := await server.republish(self._id, self._sequence + 1)
                ).NotificationData:
                    self._store(message, is_complete=False)
            # Some servers answer the above even for a subscription that has expired.
            check = ua.SetPublishingModeParameters(True, [ua.IntegerId(self._id)])
            (await server.set_publishing_mode(check))[0].check()
        except BadSubscriptionIdInvalid:
            return False
        server._subscription_callbacks[self._id] = self._on_publish  # there is no public way
        server.ensure_publish_loop()
        return True

    async def _subscribe(self, session: Session) -> None:
        if self._is_ours:
            self._connector.report.count(Count.GAP, "the server did not keep the subscription")
        self._changes.restart(is_resumed=False)
        request = ua.CreateSubscriptionParameters(
            RequestedPublishingInterval=PUBLISHING_MILLISECONDS,
            RequestedLifetimeCount=1000 * SESSION_SECONDS // PUBLISHING_MILLISECONDS,
            RequestedMaxKeepAliveCount=KEEP_ALIVE_COUNT,
            MaxNotificationsPerPublish=NOTIFICATIONS_PER_MESSAGE,
            PublishingEnabled=True,
        )
        self._sequence, self._is_ours, self._refused = 0, False, {}
        granted = await session.uaclient.session.create_subscription(request, self._on_publish)
        keep_alive = granted.RevisedPublishingInterval * granted.RevisedMaxKeepAliveCount / 1000
        self._id, self._silence = granted.SubscriptionId, TIMEOUT_SECONDS + 2 * keep_alive
        self._save()
        await self._monitor(session, range(len(self._tags)))
        if len(self._refused) == len(self._tags):
            await session.close_session()
            raise LatentwatchError(f"{self._refusals()}; --list shows the nodes that it has")
        self._is_ours = True
        self._save()

    async def _monitor(self, session: Session, handles: Iterable[int]) -> None:
        namespaces, requests, before = await session.get_namespace_array(), [], dict(self._refused)
        sampling = 1000 * min(self._connector.period / 2, MAX_SAMPLING_SECONDS)
        for handle in handles:
            node = ua.NodeId.from_string(self._tags[handle].node)
            if uri := getattr(node, "NamespaceUri", None):
                if uri not in namespaces:
                    self._refused[handle] = "no such namespace"
                    continue
                node = ua.NodeId(node.Identifier, ua.Int16(namespaces.index(uri)))
            parameters = ua.MonitoringParameters(
                ClientHandle=handle,
                SamplingInterval=sampling,
                QueueSize=QUEUE_SIZE,
                DiscardOldest=True,
            )
            item = ua.ReadValueId(NodeId=node, AttributeId=AttributeIds.Value)
            requests.append(
                ua.MonitoredItemCreateRequest(item, ua.MonitoringMode.Reporting, parameters)
            )
        for start in range(0, len(requests), NODES_PER_CALL):
            part = requests[start : start + NODES_PER_CALL]
            call = ua.CreateMonitoredItemsParameters(self._id, ua.TimestampsToReturn.Both, part)
            results = await session.uaclient.session.create_monitored_items(call)
            for request, result in zip(part, results, strict=True):
                self._refused.pop(handle := request.RequestedParameters.ClientHandle, None)
                if not result.StatusCode.is_good():
                    self._refused[handle] = result.StatusCode.name
        if self._refused != before:
            self._save()

    def _on_publish(self, result: ua.PublishResult) -> None:
        """The library acknowledges a message when this returns."""
        self._heard, message = time.monotonic(), result.NotificationMessage
        if self._failure:
            raise asyncio.CancelledError
        if any(isinstance(x, ua.StatusChangeNotification) for x in message.NotificationData or ()):
            self._failure = UnreachableError(f"the connection to {self._address} was lost")
            return
        try:
            self._store(message, is_complete=not result.MoreNotifications)
        except Exception as error:
            self._failure = error
            raise asyncio.CancelledError from None  # ends the library's loop, which logs any other

    def _store(self, message: ua.NotificationMessage, is_complete: bool) -> None:
        marks: Marks = {}
        if message.NotificationData:
            if message.SequenceNumber > self._sequence + 1:
                self._connector.report.count(Count.GAP, "the server skipped sequence numbers")
            marks["subscription", "sequence"] = self._sequence = message.SequenceNumber
        self._changes.deliver(message, is_complete, marks)

    def _save(self) -> None:
        saved: dict[str, object] = {
            "id": self._id,
            "sequence": self._sequence,
            "silence": self._silence,
        }
        saved |= {"mapping": self._is_ours and self._mapping, "refused": self._refused}
        self._connector.deliver([], {("subscription", name): x for name, x in saved.items()})

    def _show_refused(self) -> None:
        if self._refused:
            message = f"{self._refusals()}. Reading the others, and asking again for these."
            self._connector.report.state("nodes", message, is_problem=True)
        else:
            self._connector.report.state("nodes", "The server has every node of the mapping.")

    def _refusals(self) -> str:
        tags = [(self._tags[handle], reason) for handle, reason in sorted(self._refused.items())]
        named = [f"{x.node} for {x.asset} {x.sensor} ({reason})" for x, reason in tags]
        more = f" and {len(named) - SHOWN_NODES:,} more" * (len(named) > SHOWN_NODES)
        return f"{self._address} refused the node {', '.join(named[:SHOWN_NODES])}{more}"
