"""A served model with its settings, kept in step with what Redis says of them."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from latentwatch.errors import LatentwatchError
from latentwatch.formats.records import RecordReader
from latentwatch.model.model import Model
from latentwatch.model.runtime import DeviceChoice
from latentwatch_service.storage.settings import Settings
from latentwatch_service.storage.store import Store

log = logging.getLogger("latentwatch")


@dataclass(frozen=True, slots=True, eq=False)
class Active:
    """What judges records. A change replaces it whole, so no record sees half of one."""

    model: Model
    shadow: Model | None
    reader: RecordReader
    settings: Settings
    threshold: float
    false_alarm_rate: float | None

    @classmethod
    def of(cls, settings: Settings, model: Model, shadow: Model | None = None) -> "Active":
        return cls(model, shadow, RecordReader(model.manifest), settings, *settings.resolve(model))

    @property
    def models(self) -> list[Model]:
        return [self.model, self.shadow] if self.shadow else [self.model]


class Detector:
    def __init__(self, name: str, model: Model, store: Store) -> None:
        self.name = name
        self.store = store
        self.active = Active.of(Settings(model=model.id, given=model.id), model)
        self._device: DeviceChoice = "auto" if model.runtime.spare else model.runtime.device
        self.replicas = [store.replica]
        self._in_turn = asyncio.Lock()  # or a slow reply could bring back older settings

    async def enrol(self, partitions: int | None) -> None:
        """A file that differs from the one last given becomes active. A restart changes nothing."""
        given = self.active.model
        while True:
            old, _ = await self.store.poll()
            new = base = old or self.active.settings
            if base.given != given.id:
                new = base.with_active(given.id).revised(given=given.id, shadow=None)
            if old is None or (partitions or base.partitions) != base.partitions:
                new = new.revised(partitions=partitions or base.partitions)
            if new is old:
                return await self.refresh()
            if await self._settle(old, await self._load(new) or self._alone(new), "start", [given]):
                return None

    async def refresh(self, heartbeat: bool = False) -> None:
        async with self._in_turn:
            await self._refresh(heartbeat)

    async def change(
        self, revise: Callable[[Settings], Settings], by: str, upload: Model | None = None
    ) -> Active:
        uploads = [upload] if upload else []
        async with self._in_turn:
            while True:
                await self._refresh()
                old = self.active.settings
                new = await self._load(revise(old), uploads)
                if new is None:
                    raise LatentwatchError("Redis no longer holds that model; upload it again")
                if await self._settle(old, new, by, uploads):
                    return new

    async def _refresh(self, heartbeat: bool = False) -> None:
        stored, replicas = await self.store.poll(heartbeat)
        if heartbeat:
            self.replicas = replicas
        if stored and stored.revision == self.active.settings.revision:
            return
        if stored and (active := await self._load(stored)):
            if active.model is not self.active.model:
                log.info("%s: following the settings to model %s", self.name, active.model.id)
            self.active = active
            return
        log.warning("%s: Redis has lost the settings or a model; restoring them", self.name)
        restored = self._alone(stored or self.active.settings)
        await self._settle(stored, restored, "restore", [restored.model])

    def _alone(self, settings: Settings) -> Active:
        """The settings with no model but the one that this replica runs."""
        model = self.active.model
        return Active.of(settings.revised(model=model.id, previous=None, shadow=None), model)

    async def _load(self, settings: Settings, uploads: Sequence[Model] = ()) -> Active | None:
        """None if a model that the settings name is nowhere to be had."""
        models = {model.id: model for model in (*self.active.models, *uploads)}
        for wanted in filter(None, (settings.model, settings.shadow)):
            if wanted not in models:
                if not (content := await self.store.model_file(wanted)):
                    return None
                models[wanted] = await self.open(content)
        return Active.of(settings, models[settings.model], models.get(settings.shadow or ""))

    async def as_it_was(self, settings: Settings) -> Active | None:
        """Under earlier settings. A shadow that has been dropped since is left out."""
        return await self._load(settings) or await self._load(settings.revised(shadow=None))

    async def open(self, content: bytes) -> Model:
        return await asyncio.to_thread(Model, content, self._device)

    async def _settle(
        self, old: Settings | None, new: Active, by: str, files: Sequence[Model]
    ) -> bool:
        note = {
            "time": datetime.now(UTC),
            "by": by,
            "model": new.model.id,
            "shadow": new.settings.shadow,
            "threshold": new.threshold,
            "false_alarm_rate": new.false_alarm_rate,
            "rules": new.settings.rules,
        }
        outcome = await self.store.settle(old, new.settings, new.model.manifest, note, files)
        if old and outcome == "not drained":
            raise LatentwatchError(
                f"{self.name} has unscored records in its {old.partitions} partition(s); serve "
                f"with --partitions {old.partitions} until the backlog is 0, then change it"
            )
        if outcome == "settled":
            self.active = new
        return outcome == "settled"
