"""A served model with its settings, kept in step with Redis."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec.structs import replace

from latentwatch.columns import Columns
from latentwatch.errors import LatentwatchError, listing
from latentwatch.formats.json import JsonReader
from latentwatch.model.model import Model
from latentwatch.model.runtime import DeviceChoice
from latentwatch_service.detector.trial import try_model
from latentwatch_service.monitoring.metrics import Metrics
from latentwatch_service.monitoring.problems import Problems
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.monitoring.summaries import MAX_PER_SECOND, ScoreSummary, read_summaries
from latentwatch_service.storage.failover import replicated
from latentwatch_service.storage.settings import Settings
from latentwatch_service.storage.store import Store
from latentwatch_service.threads import Threads

log = logging.getLogger("latentwatch")


@dataclass(frozen=True, slots=True, eq=False)
class LoadedSettings:
    """Settings with their models. A change replaces it whole, so no record sees half of one."""

    settings: Settings
    model: Model
    shadow: Model | None
    reader: JsonReader
    threshold: float
    false_alarm_rate: float | None

    @classmethod
    def of(cls, settings: Settings, model: Model, shadow: Model | None = None) -> "LoadedSettings":
        model = model.with_time_zone(settings.time_zone)
        return cls(settings, model, shadow, JsonReader(model.manifest), *settings.resolve(model))

    @property
    def models(self) -> list[Model]:
        return [self.model, self.shadow] if self.shadow else [self.model]


class Detector:
    def __init__(self, name: str, model: Model, store: Store) -> None:
        self.name, self.store, self.metrics = name, store, Metrics(name)
        self.problems = Problems(name, store, self.metrics)
        self.active = LoadedSettings.of(Settings(model=model.id, given=model.id), model)
        self.replicas, self._given = [store.replica], model
        self.request_threads, self.worker_threads = Threads(), Threads()
        self._device: DeviceChoice = "auto" if model.runtime.cpu_session else model.runtime.device
        self._lock = asyncio.Lock()  # or a slow reply could bring back older settings
        self._unusable: dict[str, str] = {}  # why a stored shadow failed its trial, by its id

    async def try_stored_shadow(self) -> None:
        """Call it before any settings are loaded. A shadow that fails stays stored, unused."""
        settings = await self.store.settings()
        if settings and settings.shadow and (file := await self.store.model_file(settings.shadow)):
            try:
                await try_model(file)
            except LatentwatchError as error:
                self._unusable[settings.shadow] = str(error)

    async def register(
        self, partitions: int | None, replace_sensors: bool = False, time_zone: str | None = None
    ) -> None:
        """Join the detector in Redis. A model file that it has not been given becomes active."""
        given = self._given
        while True:
            old = await self.store.settings()
            base = old or self.active.settings
            new = base.with_given(given.id).with_time_zone(time_zone)
            if new.model != base.model and not replace_sensors:
                self._check_sensors(await self.store.columns())
            if old is None or (partitions or base.partitions) != base.partitions:
                new = new.revised(partitions=partitions or base.partitions)
            if new is old:
                await self.refresh()
                break
            loaded = await self._load(new, [given]) or self._with_own_model(new)
            if await self._save(old, loaded, "start", [given]):
                break
        if self.active.model.id != given.id:
            message = "%s: the given file, model %s, has been replaced; see `latentwatch model`"
            log.warning(message, self.name, given.id)

    async def refresh(self) -> None:
        async with self._lock:
            await self._refresh()
        for model, reason in self._unusable.items():
            if model == self.active.settings.shadow and not self.active.shadow:
                self.problems.report(Kind.shadow_failing, f"The shadow is not run: {reason}", model)
            else:
                self.problems.resolve(Kind.shadow_failing, model)

    async def change(
        self, revise: Callable[[Settings], Settings], by: str, upload: Model | None = None
    ) -> LoadedSettings:
        uploads = [upload] if upload else []
        async with replicated(self.store), self._lock:
            while True:
                await self._refresh()
                old = self.active.settings
                new = await self._load(revise(old), uploads)
                if new is None:
                    raise LatentwatchError("Redis no longer holds that model; upload it again")
                if await self._save(old, new, by, uploads):
                    return new

    async def load(self, settings: Settings, at_hand: Sequence[Model] = ()) -> LoadedSettings:
        """Load settings that may be outdated. If their model is gone, the current ones stand in."""
        if settings.revision == self.active.settings.revision:
            return self.active
        loaded = await self._load(settings, at_hand)
        return loaded or await self._load(settings.revised(shadow=None), at_hand) or self.active

    async def summaries(self, seconds: int) -> list[ScoreSummary]:
        """The score summaries of the last `seconds` in which records came."""
        model, partitions = self.active.model, self.active.settings.partitions
        count = seconds * min(partitions, MAX_PER_SECOND)
        bodies = [body for _, body in await self.store.page(self.store.keys.pulse, None, count)]
        return await self.request_threads.run(read_summaries, bodies, model, seconds, partitions)

    async def open_model(self, content: bytes) -> Model:
        return await asyncio.to_thread(Model, content, self._device)

    def _check_sensors(self, served: Columns | None) -> None:
        """Two files named `model.onnx` are easily given to one detector by mistake."""
        if served and (odd := sorted(set(served.sensors) ^ set(self._given.sensors))):
            raise LatentwatchError(
                f"the detector {self.name!r} has a model with other sensors: {listing(odd)} "
                "are in only one of the two. Serve this one under another name, as "
                "NAME=MODEL.onnx; or, to change the sensors, add --replace-sensors"
            )

    async def _refresh(self) -> None:
        stored = await self.store.settings()
        if stored and stored.revision == self.active.settings.revision:
            return
        if stored and (active := await self._load(stored)):
            if active.model.id != self.active.model.id:
                log.info("%s: following the settings to model %s", self.name, active.model.id)
            self.active = active
            return
        text = "time(s) Redis had lost the settings or a model; restoring them from a replica"
        self.problems.count(Kind.settings_restored, 1, text)
        restored = self._with_own_model(stored or self.active.settings)
        await self._save(stored, restored, "restore", [restored.model])

    def _with_own_model(self, settings: Settings) -> LoadedSettings:
        """The settings with no model but the one that this replica runs."""
        model = self.active.model
        settings = settings.revised(model=model.id, previous=None, shadow=None)
        return LoadedSettings.of(settings, model)

    async def _load(
        self, settings: Settings, at_hand: Sequence[Model] = ()
    ) -> LoadedSettings | None:
        """None if one of the settings' models is neither in memory nor in Redis."""
        models = {model.id: model for model in (*self.active.models, *at_hand)}
        for wanted in filter(None, (settings.model, settings.shadow)):
            if wanted not in models and wanted in self._unusable:
                if wanted == settings.model:
                    raise LatentwatchError(self._unusable[wanted])
            elif wanted not in models:
                if not (content := await self.store.model_file(wanted)):
                    return None
                models[wanted] = await self.open_model(content)
        model, shadow = models[settings.model], models.get(settings.shadow or "")
        if shadow and set(shadow.sensors) != set(model.sensors):
            log.warning(
                "%s: the shadow has other sensors than the model, and is dropped", self.name
            )
            settings, shadow = replace(settings, shadow=None), None
        return LoadedSettings.of(settings, model, shadow)

    async def _save(
        self, old: Settings | None, new: LoadedSettings, by: str, models: Sequence[Model]
    ) -> bool:
        """False if someone else changed the settings first."""
        entry = {
            "time": datetime.now(UTC),
            "by": by,
            "model": new.model.id,
            "shadow": new.settings.shadow,
            "threshold": new.threshold,
            "false_alarm_rate": new.false_alarm_rate,
            "rules": new.settings.rules,
            "time_zone": new.model.manifest.time_zone,
        }
        outcome = await self.store.configure(old, new.settings, new.model.manifest, entry, models)
        if old and outcome == "not drained":
            raise LatentwatchError(
                f"{self.name} has unscored records in its {old.partitions} partition(s); serve "
                f"with --partitions {old.partitions} until the backlog is 0, then change it"
            )
        if outcome == "done":
            self.active = new
        return outcome == "done"
