"""A tuned redis-py consumer: XREADGROUP with raw replies, orjson, pipelined XADD and XACK.

It drains the stream `in` and prints the seconds that took.
"""

import sys
import time
from operator import itemgetter

import numpy as np
import orjson
import redis

from benchmarks.peers.plain_model import SENSORS, THRESHOLD, score

client = redis.Redis.from_url(sys.argv[1], protocol=2, socket_read_size=2**20)
client.set_response_callback("XREADGROUP", lambda reply, **_: reply)
client.xgroup_create("in", "scorers", "0")
by_name, by_field = itemgetter(*SENSORS), itemgetter(*map(str.encode, SENSORS))


def readings(pairs):
    if len(pairs) == 2:
        return by_name(orjson.loads(pairs[1]))
    return tuple(map(float, by_field(dict(zip(pairs[::2], pairs[1::2], strict=False)))))


start = time.perf_counter()
while reply := client.xreadgroup("scorers", "one", {"in": ">"}, 1000):
    entries = reply[0][1]
    scores = score([readings(pairs) for _, pairs in entries])
    with client.pipeline(transaction=False) as pipeline:
        for row in np.flatnonzero(scores > THRESHOLD):
            event = {"id": entries[row][0].decode(), "score": float(scores[row])}
            pipeline.xadd("out", {"body": orjson.dumps(event)})
        pipeline.xack("in", "scorers", *[entry_id for entry_id, _ in entries])
        pipeline.execute()
print(time.perf_counter() - start)
