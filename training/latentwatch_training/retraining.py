"""Download a service's recent records and its model's recipe, for retraining."""

from typing import Any

import msgspec
import polars as pl

from latentwatch.batch import Batch
from latentwatch.client.client import Client
from latentwatch.errors import LatentwatchError
from latentwatch.formats import block
from latentwatch.formats.timestamps import to_seconds
from latentwatch.model.model import Model
from latentwatch_training.recipe import Recipe


def recent_records(client: Client, **options: Any) -> tuple[pl.DataFrame, Recipe]:
    manifest = Model(client.download("/v1/admin/models/active"), "cpu").manifest
    batches, after = [], "0-0"
    while entries := msgspec.msgpack.decode(client.download("/v1/admin/recent", after=after)):
        batches += [block.decode(content, manifest) for _, content in entries]
        after = entries[-1][0]
    if not batches:
        raise LatentwatchError("the service has kept no records yet; send some, and wait a moment")
    batch = Batch.concatenate(batches)
    table = pl.DataFrame(batch.values, list(manifest.sensors), orient="row")
    times = pl.Series(manifest.time_column or "time", to_seconds(batch.meta["time"]))
    table = table.with_columns(times)
    assets = batch.assets()
    if manifest.asset_column or any(assets):  # a model of one machine may serve several
        table = table.with_columns(pl.Series(manifest.asset_column or "asset", assets))
    table = table.with_columns(pl.lit("").alias(tag) for tag in manifest.tag_columns)
    stored = manifest.recipe | manifest.names()
    stored["counters"] = manifest.conditioning.counters
    return table, Recipe(**stored | options)
