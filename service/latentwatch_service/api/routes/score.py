"""`POST /v1/score`: score records at once, and store nothing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from fastapi import Request, Response

from latentwatch.model.model import Model
from latentwatch.model.scores import Scores
from latentwatch.state import History
from latentwatch_service.api import schemas
from latentwatch_service.api.batcher import Batcher
from latentwatch_service.api.body import ARROW, DecodedBodies, decode_bodies, is_json
from latentwatch_service.api.replies import count_rejected, record_responses
from latentwatch_service.api.routes.dependencies import api_router, find_detector, named_detector
from latentwatch_service.api.uploads import receive_body
from latentwatch_service.detector.detector import Detector

router = api_router("records", named_detector)
_batcher = cache(Batcher)


@router.post("/score", response_model=schemas.Scored)
async def score_records(request: Request) -> Response:
    """Scores the records at once, and stores nothing. Arrow in gives Arrow out."""
    detector = find_detector(request)
    return await _batcher(detector, _score_in_thread).submit(await receive_body(request))


async def _score_in_thread(detector: Detector, bodies: Sequence[bytes]) -> list[Response]:
    return await detector.request_threads.run(_score, detector, bodies)


def _score(detector: Detector, bodies: Sequence[bytes]) -> list[Response]:
    active, metrics = detector.active, detector.metrics
    decoded = decode_bodies(bodies, active.reader)
    with metrics.inference(len(decoded.batch)):
        scores = _score_separately(decoded, active.model, active.threshold, not is_json(bodies[0]))
    metrics.answered.inc(len(scores) - len(scores.rejected))
    count_rejected(detector, scores.rejected)
    metrics.count_missing(scores.missing)
    if bodies[0].startswith(ARROW) and not decoded.errors:  # only JSON bodies are batched
        return [_arrow_response(scores)]

    score, error = scores.score.tolist(), scores.reconstruction_error.tolist()
    is_anomaly = scores.is_anomaly.tolist()
    for row in scores.rejected:
        is_anomaly[row] = None

    def content_for(rows: slice, _: int) -> dict[str, Any]:
        return {
            "threshold": scores.threshold,
            "score": score[rows],
            "reconstruction_error": error[rows],
            "is_anomaly": is_anomaly[rows],
        }

    return record_responses(
        replace(decoded, batch=scores.batch), active.model.sensors, 200, content_for
    )


def _score_separately(
    decoded: DecodedBodies, model: Model, threshold: float, is_table: bool
) -> Scores:
    """A record's history is the earlier records of its asset in its own request."""
    batch = decoded.batch
    assets = batch.assets() if model.relates(batch) else []
    by_body = [assets[start:stop] for start, stop in decoded.bounds] if assets else []
    if all(len(own) < 2 or len(set(own)) == len(own) for own in by_body):
        return model.score_batch(batch, threshold, None)
    if is_table:
        return model.score_table(batch, threshold, History(), model.times(batch))
    if len(by_body) > 1:  # rename the assets, so that no two requests share one
        is_fleet = model.manifest.conditioning.fleet
        assets = [
            f"{number} {asset}" if asset or not is_fleet else ""
            for number, own in enumerate(by_body)
            for asset in own
        ]
        batch = replace(batch, meta={**batch.meta, "asset": assets})
    return model.score_batch(batch, threshold, History())


def _arrow_response(scores: Scores) -> Response:
    import polars as pl

    from latentwatch.formats.arrow import write_arrow

    if scores.rejected or scores.missing:
        table = scores.to_polars(top_sensor=False)
    else:
        table = pl.DataFrame(scores.columns())
    table.insert_column(3, pl.Series("threshold", np.full(len(scores), scores.threshold)))
    return Response(write_arrow(table), media_type="application/vnd.apache.arrow.stream")
