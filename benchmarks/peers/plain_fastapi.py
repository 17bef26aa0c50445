"""FastAPI and pydantic, as their tutorials would have it, on uvloop and httptools."""

import sys
from operator import attrgetter

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel, create_model

from benchmarks.peers.plain_model import SENSORS, THRESHOLD, score

Record = create_model("Record", **dict.fromkeys(SENSORS, float))
readings = attrgetter(*SENSORS)
app = FastAPI()


class Scored(BaseModel):
    score: list[float]
    is_anomaly: list[bool]


@app.post("/v1/score")
async def score_records(records: list[Record] | Record) -> Scored:
    scores = score(list(map(readings, records if isinstance(records, list) else [records])))
    return Scored(score=scores.tolist(), is_anomaly=(scores > THRESHOLD).tolist())


uvicorn.run(app, port=int(sys.argv[1]), log_level="error", access_log=False)
