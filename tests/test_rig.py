"""The tests' own servers do not outlast them."""

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.rig import ROOT, wait_for

KILLED_TEST = """
import os, signal
from tests.rig import RedisServer, Service
redis = RedisServer()
servers = [redis.process, Service(redis).process]
for server in servers:
    print(server.pid, flush=True)
    server.send_signal(signal.SIGSTOP)
redis._folder.cleanup()
os.kill(os.getpid(), signal.SIGKILL)
"""


def has_ended(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return True


def test_a_killed_test_run_leaves_no_server_behind_even_a_frozen_one(tmp_path):
    with (tmp_path / "pids").open("w") as output:
        killed = subprocess.run([sys.executable, "-c", KILLED_TEST], cwd=ROOT, stdout=output)
    assert killed.returncode == -signal.SIGKILL
    redis, service = (tmp_path / "pids").read_text().split()
    wait_for(lambda: has_ended(redis) and has_ended(service))
