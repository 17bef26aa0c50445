"""Recognize the messages that a broker sends again, although they are in the spool."""

import math
import zlib

from paho.mqtt.client import MQTTMessage

from latentwatch.connectors.spool import Marks, Spool

RECENT = 10_000  # messages. Packet ids come round again after 65,535.
MAX_TOPICS = 200_000


class Redeliveries:
    """A broker repeats a message that it holds unacknowledged, under the same packet id. At every
    subscription it also repeats each topic's retained message.
    """

    def __init__(self, spool: Spool) -> None:
        self._packets: dict[str, list[int]] = spool.marks("packet")  # serial number and checksum
        self._topics: dict[str, int] = spool.marks("topic")  # the checksum of its last message
        self._serial = max((serial for serial, _ in self._packets.values()), default=0)
        self._resumed = math.inf  # the serial number up to which the broker has repeated

    def connected(self, has_session: bool) -> None:
        # A broker that starts from an older copy of its state repeats messages with no DUP flag.
        self._resumed = 0
        if not has_session:
            self._serial += RECENT

    def is_new(self, topic: str, message: MQTTMessage, marks: Marks) -> bool:
        """Adds to `marks` what must be stored with the message."""
        checksum = zlib.crc32(message.payload, zlib.crc32(topic.encode()))
        if message.retain and self._topics.get(topic) == checksum:
            return False
        if message.qos:
            packet = str(message.mid)
            serial, earlier = self._packets.get(packet, (0, None))
            is_known = earlier == checksum and self._serial - serial < RECENT
            if is_known and (message.dup or serial > self._resumed):
                self._resumed = max(self._resumed, serial)
                return False
            self._resumed = math.inf
            self._serial += 1
            marks["packet", packet] = self._packets[packet] = [self._serial, checksum]
        if topic in self._topics or len(self._topics) < MAX_TOPICS:
            marks["topic", topic] = self._topics[topic] = checksum
        return True

    def expect_again(self, topic: str, marks: Marks) -> None:
        """For a retained message that did not go to the spool."""
        if topic in self._topics:
            marks["topic", topic] = self._topics[topic] = 0
