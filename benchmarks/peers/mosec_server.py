"""Mosec with orjson. The second argument is its batch size: 64 with a wait of 1 ms, or 1."""

import sys
from operator import itemgetter

import orjson
from mosec import Server, Worker

from benchmarks.peers.plain_model import SENSORS, THRESHOLD, score

readings = itemgetter(*SENSORS)


class Scorer(Worker):
    def deserialize(self, data):
        return orjson.loads(data)

    def serialize(self, data):
        return orjson.dumps(data)

    def forward(self, data):
        if self.max_batch_size > 1:
            scores = score(list(map(readings, data))).tolist()
            return [{"score": [one], "is_anomaly": [one > THRESHOLD]} for one in scores]
        scores = score(list(map(readings, data if isinstance(data, list) else [data])))
        return {"score": scores.tolist(), "is_anomaly": (scores > THRESHOLD).tolist()}


if __name__ == "__main__":
    port, batch = sys.argv[1:]
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", port, "--log-level", "error"]
    server = Server()
    server.append_worker(Scorer, max_batch_size=int(batch), max_wait_time=1, route="/v1/score")
    server.run()
