"""Load for a server on one core, from wrk and Redis on another."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from latentwatch_service.storage.private_redis import free_port
from tests.rig import wait_for

SERVER_CORE, LOAD_CORE = (
    ("taskset", "-c", str(core)) for core in sorted(os.sched_getaffinity(0))[:2]
)


def wrk(url, bodies, connections, seconds, refusals=False):
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(number)) for number in range(len(bodies))]
        for file, body in zip(files, bodies, strict=True):
            file.write_bytes(body)
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "10s"]
        script = ["-s", Path(__file__).with_name("post.lua")]
        printed = subprocess.check_output([*LOAD_CORE, "wrk", *options, *script, url, "--", *files])
    result = json.loads(printed.splitlines()[-1])
    assert refusals or result["errors"] == 0, printed.decode()
    return result


def peer_command(name, *arguments):
    return [*SERVER_CORE, sys.executable, "-m", f"benchmarks.peers.{name}", *map(str, arguments)]


@contextmanager
def peer_server(name, model, *arguments):
    port = free_port()
    command, env = peer_command(name, port, *arguments), os.environ | {"MODEL": str(model)}
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            wait_for(lambda: httpx.get(url))
            yield url
        finally:
            server.terminate()
