"""A detector's Redis keys. They share one hash tag, so one script can reach them all."""

import hashlib
import zlib


class Keys:
    def __init__(self, detector: str) -> None:
        self._prefix = f"latentwatch:{{{detector}}}:"
        self.anomalies = self._prefix + "anomalies"
        self.incidents = self._prefix + "incidents"
        self.dead_letters = self._prefix + "dead-letters"
        self.state = self._prefix + "state"
        self.models = self._prefix + "models"
        self.open_incidents = self._prefix + "incidents:open"
        self.recent = self._prefix + "recent"
        self.pulse = self._prefix + "pulse"
        self.incident_ranks = self._prefix + "incidents:ranks"
        self.inherited = self._prefix + "checkpoints:inherited"
        self.unreadable = self._prefix + "checkpoints:unreadable"
        self.format_1_checkpoints = [self._prefix + x for x in ("checkpoints", "checkpoints:older")]
        self.problems = self._prefix + "problems"
        self.audit = self._prefix + "audit"
        self.replicas = self._prefix + "replicas"

    def named(self, *names: str) -> dict[str, str]:
        """Some of the keys above by attribute name, which is also their name in the scripts."""
        return {name: getattr(self, name) for name in names}

    def records(self, partition: int) -> str:
        return self._prefix + (f"records:{partition}" if partition else "records")

    def all_records(self, partitions: int) -> list[str]:
        return [self.records(partition) for partition in range(partitions)]

    def checkpoint(self, partition: int) -> str:
        return f"{self._prefix}checkpoints:{partition}"

    def lease(self, partition: int) -> str:
        return f"{self._prefix}lease:{partition}"

    def retries(self, target: str) -> str:
        return f"{self._prefix}retries:{target}"

    def request(self, idempotency_key: bytes) -> str:
        return f"{self._prefix}request:{hashlib.sha256(idempotency_key).hexdigest()[:32]}"


def partition_of(asset: str, partitions: int) -> int:
    return zlib.crc32(asset.encode()) % partitions
