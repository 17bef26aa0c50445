"""`latentwatch serve`."""

import logging
import os
from typing import Annotated

from typer import Argument

from latentwatch_cli.allocator import share_memory_between_threads
from latentwatch_cli.options import AdminToken, ApiToken, DataDir, Device, Port, setting


def serve(
    models: Annotated[
        list[str], Argument(metavar="[NAME=]MODEL.onnx...", help="One detector for each.")
    ],
    redis: Annotated[
        str | None,
        setting("REDIS_URL", "Default: a private Redis in the data folder.", metavar="URL"),
    ] = None,
    host: Annotated[str, setting("HOST", "A non-loopback host needs --api-token.")] = "127.0.0.1",
    port: Port = 8000,
    data_dir: DataDir = None,
    device: Device = "auto",
    admin_token: AdminToken = None,
    api_token: ApiToken = None,
    partitions: Annotated[
        int | None, setting("PARTITIONS", "Number of input streams. Default: as before, or 1.")
    ] = None,
    replace_sensors: Annotated[
        bool,
        setting(
            "REPLACE_SENSORS", "Let a model replace one with other sensors.", "--replace-sensors"
        ),
    ] = False,
    time_zone: Annotated[
        str | None,
        setting(
            "TIME_ZONE",
            "Of times with no offset; or `model`, for the model's. Default: as before.",
            metavar="ZONE",
        ),
    ] = None,
    max_backlog: Annotated[
        int, setting("MAX_BACKLOG", "Unscored records at which ingest answers 429.", min=1)
    ] = 1_000_000,
    output_budget: Annotated[
        float | None,
        setting("OUTPUT_BUDGET", "MiB for each output stream. Default: from maxmemory.", min=0.01),
    ] = None,
    webhook: Annotated[
        str | None, setting("WEBHOOK", "Where to POST incidents.", metavar="URL")
    ] = None,
    webhook_secret: Annotated[
        str | None, setting("WEBHOOK_SECRET", "To sign them. Default: one in the data folder.")
    ] = None,
) -> None:
    """Serve models: take records over HTTP and from Redis, and write events to Redis."""
    # A replica uses one core. Numpy's extra threads would only spin, and slow it on a busy machine.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    share_memory_between_threads()
    from latentwatch.local import data_folder
    from latentwatch_service.config import Config, name_models
    from latentwatch_service.main import serve

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("latentwatch").setLevel(logging.INFO)
    serve(
        Config(
            models=name_models(models),
            redis_url=redis,
            webhook_url=webhook,
            webhook_secret=webhook_secret,
            host=host,
            port=port,
            data_dir=data_folder(data_dir),
            device=device,
            admin_token=admin_token,
            api_token=api_token,
            partitions=partitions,
            replace_sensors=replace_sensors,
            time_zone=time_zone,
            max_backlog=max_backlog,
            output_budget=round(output_budget * 2**20) if output_budget else None,
        )
    )
