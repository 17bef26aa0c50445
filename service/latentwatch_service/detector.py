"""A served model with its threshold, kept in step with what Redis says of them."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from latentwatch.errors import LatentwatchError
from latentwatch.model import Model
from latentwatch.records import RecordReader
from latentwatch_service.settings import Settings
from latentwatch_service.store import Store

log = logging.getLogger("latentwatch")


@dataclass(frozen=True, slots=True, eq=False)
class Active:
    """What judges records. A change replaces it whole, so no record sees half of one."""

    model: Model
    reader: RecordReader
    settings: Settings
    threshold: float
    false_alarm_rate: float | None

    @classmethod
    def of(cls, model: Model, settings: Settings) -> "Active":
        return cls(model, RecordReader(model.manifest), settings, *settings.resolve(model))


class Detector:
    def __init__(self, name: str, model: Model, store: Store) -> None:
        self.name = name
        self.store = store
        self.active = Active.of(model, Settings(model=model.id))
        self.replicas = [store.replica]
        self._in_turn = asyncio.Lock()  # or a slow reply could bring back older settings

    async def enrol(self, partitions: int | None) -> None:
        """Make the model that this replica was started with the active one."""
        model = self.active.model
        while True:
            old, _ = await self.store.poll()
            base = old or self.active.settings
            new = base.revised(model=model.id, partitions=partitions or base.partitions)
            if old and (old.model, old.partitions) == (new.model, new.partitions):
                self.active = Active.of(model, old)
                return
            if await self._settle(old, Active.of(model, new), "start", model.content):
                return

    async def refresh(self, heartbeat: bool = False) -> None:
        async with self._in_turn:
            await self._refresh(heartbeat)

    async def change(self, revise: Callable[[Settings], Settings], by: str) -> Active:
        async with self._in_turn:
            while True:
                await self._refresh()
                old = self.active
                if await self._settle(old.settings, Active.of(old.model, revise(old.settings)), by):
                    return self.active

    async def _refresh(self, heartbeat: bool = False) -> None:
        stored, replicas = await self.store.poll(heartbeat)
        if heartbeat:
            self.replicas = replicas
        model, settings = self.active.model, self.active.settings
        if stored and stored.revision == settings.revision:
            return
        if stored and stored.model != model.id and (content := await self.store.model_file()):
            model = await asyncio.to_thread(Model, content, model.runtime.device)
            if model.id != stored.model:  # it changed again between the two reads
                return
            log.info("%s: following the other replicas to model %s", self.name, model.id)
        if stored and stored.model == model.id:
            self.active = Active.of(model, stored)
            return
        log.warning("%s: Redis has lost the settings or the model; restoring them", self.name)
        restored = Active.of(model, (stored or settings).revised(model=model.id))
        await self._settle(stored, restored, "restore", model.content)

    async def _settle(self, old: Settings | None, new: Active, by: str, file: bytes = b"") -> bool:
        note = {
            "time": datetime.now(UTC),
            "by": by,
            "model": new.model.id,
            "threshold": new.threshold,
            "false_alarm_rate": new.false_alarm_rate,
        }
        outcome = await self.store.settle(old, new.settings, note, file)
        if old and outcome == "not drained":
            raise LatentwatchError(
                f"{self.name} has unscored records in its {old.partitions} partition(s); serve "
                f"with --partitions {old.partitions} until the backlog is 0, then change it"
            )
        if outcome == "settled":
            self.active = new
        return outcome == "settled"
