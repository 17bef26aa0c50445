"""One connection to an MQTT broker, on paho, driven by the caller's thread."""

import select
import socket
import ssl
import time
from collections.abc import Iterable, Sequence
from typing import Any, Self

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from latentwatch.connectors.address import Address, UnreachableError
from latentwatch.errors import LatentwatchError, listing

KEEP_ALIVE_SECONDS = 10
TIMEOUT_SECONDS = 10
SESSION_SECONDS = 7 * 86_400  # for which the broker is asked to keep messages
WINDOW = 1000  # messages that the broker may send before the first is acknowledged

_CREDENTIALS_REFUSED = ("Bad user name or password", "Not authorized")
_TRY_LATER = ("Server unavailable", "Server busy", "Quota exceeded", "Connection rate exceeded")


class Broker:
    """With a `client_id` the session is persistent. Messages are acknowledged by the caller."""

    def __init__(self, address: Address, client_id: str = "") -> None:
        self.has_session = False  # whether the broker remembered this client
        self._address, self._client_id = address, client_id
        self._messages: list[MQTTMessage] = []
        self._answer: ReasonCode | None = None
        self._granted: list[ReasonCode] | None = None
        self._farewell = ""

    def __enter__(self) -> Self:
        """Connect with MQTT 5, or else with 3.1.1."""
        self._connect(MQTTProtocolVersion.MQTTv5)
        if self._answer is None or self._answer == "Unsupported protocol version":
            self.__exit__()
            self._connect(MQTTProtocolVersion.MQTTv311)
        if self._answer is not None and not self._answer.is_failure:
            return self
        self.__exit__()
        if self._answer is None:
            raise UnreachableError(
                f"{self._address} did not answer as a broker; check the port, and whether it needs "
                "TLS (mqtts://) or a client certificate (--certificate and --key)"
            )
        refusal = f"{self._address} refused the connection ({self._answer})"
        if str(self._answer) in _TRY_LATER:
            raise UnreachableError(refusal)
        if str(self._answer) in _CREDENTIALS_REFUSED:
            raise LatentwatchError(f"{refusal}; check --username and LATENTWATCH_SOURCE_PASSWORD")
        raise LatentwatchError(f"{refusal}; see the broker's log, or try another --client-id")

    def __exit__(self, *_: object) -> None:
        connection = self._client.socket()
        self._client.disconnect()
        if connection:
            connection.close()

    def subscribe(self, filters: Sequence[str], qos: int = 1) -> None:
        self._client.subscribe([(text, qos) for text in filters])
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (granted := self._take_granted()) is None:
            if time.monotonic() > deadline:
                raise UnreachableError(f"{self._address} does not answer a subscription")
            self._check(self._exchange(0.1))
        if refused := [x for x, code in zip(filters, granted, strict=False) if code.is_failure]:
            raise LatentwatchError(
                f"{self._address} refused the subscription to {listing(refused)}; "
                "give this user the right to read it, or narrow the pattern"
            )

    def unsubscribe(self, filters: Iterable[str]) -> None:
        for text in filters:
            self._client.unsubscribe(text)

    def receive(self, seconds: float) -> list[MQTTMessage]:
        """Wait for a message, and return it with all that have arrived behind it."""
        is_open = self._exchange(0 if self._messages else seconds)
        count = 0
        while is_open and count < len(self._messages) < WINDOW:
            count = len(self._messages)
            is_open = not self._client.loop_read()
        messages, self._messages = self._messages, []
        if not messages:  # else the next call reports it
            self._check(is_open)
        return messages

    def acknowledge(self, messages: Iterable[MQTTMessage]) -> None:
        for message in messages:
            self._client.ack(message.mid, message.qos)

    def publish(self, topic: str, payload: bytes, qos: int) -> MQTTMessageInfo:
        return self._client.publish(topic, payload, qos)

    def _connect(self, version: MQTTProtocolVersion) -> None:
        address, is_clean = self._address, not self._client_id
        is_five = version == MQTTProtocolVersion.MQTTv5
        self._answer = None
        self._client = client = Client(
            CallbackAPIVersion.VERSION2,
            self._client_id,
            clean_session=None if is_five else is_clean,
            protocol=version,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_message, client.on_subscribe = self._on_message, self._on_subscribe
        client.username_pw_set(address.username, address.password)
        if address.uses_tls:
            client.tls_set_context(_tls_context(address))
            client.tls_insecure_set(address.certificates.insecure)
        options: dict[str, Any] = {}
        if is_five:
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.ReceiveMaximum = WINDOW
            properties.SessionExpiryInterval = 0 if is_clean else SESSION_SECONDS
            options = {"clean_start": is_clean, "properties": properties}
        try:
            client.connect(address.host, address.port, KEEP_ALIVE_SECONDS, **options)
        except ssl.SSLCertVerificationError as error:
            raise LatentwatchError(
                f"the certificate of {address} is not trusted ({error.verify_message}); give its "
                "authority's certificate with --trust, and use the host name that it was made for"
            ) from None
        except OSError as error:
            raise UnreachableError(
                f"cannot reach {address} ({error.strerror or error}); check the host and port"
            ) from None
        if isinstance(connection := client.socket(), socket.socket):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self._answer is None and time.monotonic() < deadline and self._exchange(0.1):
            pass

    def _exchange(self, seconds: float) -> bool:
        """Read one packet, write what waits, and keep the connection alive. False if it is lost."""
        client = self._client
        if (connection := client.socket()) is None:
            return False
        if not (isinstance(connection, ssl.SSLSocket) and connection.pending()):
            select.select([connection], [connection] * client.want_write(), [], seconds)
        return not (client.loop_read() or client.loop_write() or client.loop_misc())

    def _check(self, is_open: bool) -> None:
        if not is_open:
            raise UnreachableError(f"the connection to {self._address} was lost{self._farewell}")

    def _take_granted(self) -> list[ReasonCode] | None:
        granted, self._granted = self._granted, None
        return granted

    def _on_connect(
        self, _client: Client, _data: Any, flags: Any, answer: ReasonCode, _: Any
    ) -> None:
        self._answer, self.has_session = answer, flags.session_present

    def _on_message(self, _client: Client, _data: Any, message: MQTTMessage) -> None:
        message.properties = None  # unused, and dozens of lists for the garbage collector to visit
        self._messages.append(message)

    def _on_subscribe(self, _client: Client, _data: Any, _id: int, granted: Any, _: Any) -> None:
        self._granted = granted

    def _on_disconnect(self, _client: Client, _data: Any, flags: Any, reason: Any, _: Any) -> None:
        if flags.is_disconnect_packet_from_server:
            self._farewell = f" ({reason})"


def topic_of(message: MQTTMessage) -> str:
    try:
        return message.topic
    except UnicodeDecodeError:
        return "(a topic that is not UTF-8)"


def _tls_context(address: Address) -> ssl.SSLContext:
    files = address.certificates
    try:
        context = ssl.create_default_context(cafile=files.trust)
        if files.certificate:
            context.load_cert_chain(files.certificate, files.key, password="")
    except OSError as error:
        raise LatentwatchError(
            f"cannot use the certificates ({error.strerror or error}); "
            "give PEM files, and a key that belongs to the certificate and has no passphrase"
        ) from None
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the broker's own may be trusted
    if files.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
