"""Try a model in a child process before the service runs it.

A model file is a program. ONNX Runtime cannot be interrupted while it loads one or runs one of its
nodes, so only a process of its own can bound the time and memory that it takes.
"""

import asyncio
import os
import signal
import sys
from contextlib import suppress

import numpy as np

from latentwatch.errors import LatentwatchError
from latentwatch.model.model import Model

CPU_SECONDS = 10.0  # processor time, so that a busy machine fails no model
WALL_SECONDS = 25.0  # less than a client waits for its reply
MAX_MEMORY = 2 * 2**30
LARGE_BATCH = 2**19  # values; several times what the graph takes in one run


async def try_model(content: bytes) -> None:
    """Raise `LatentwatchError` unless the model loads and scores within the limits."""
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, str(CPU_SECONDS)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    reason = b""
    try:
        with suppress(TimeoutError):
            reason, _ = await asyncio.wait_for(child.communicate(content), WALL_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    if child.returncode:
        raise LatentwatchError(
            reason.decode(errors="replace")
            or f"the model did not load and score a trial batch in {CPU_SECONDS:g} seconds and "
            f"{MAX_MEMORY // 2**30} GiB; give a file that `latentwatch train` wrote, or train a "
            "smaller network"
        )


def _exercise(content: bytes) -> None:
    """Score small and large batches, with usual, extreme and missing readings."""
    model = Model(content, "cpu")
    centre, scale = model.graph.centre, model.graph.scale
    noise = np.random.default_rng(0).normal(size=(max(8, LARGE_BATCH // len(centre)), len(centre)))
    values = centre + scale * noise
    values[1], values[2], values[3, 0] = 1e30, -1e30, np.nan
    for rows in (1, 7, len(values)):
        model.score(values[:rows])
    model.graph.expected(values[4:])


def _limit(seconds: float) -> None:
    """The kernel enforces these, so they hold even if the service is killed meanwhile."""
    if sys.platform != "win32":
        import resource

        signal.setitimer(signal.ITIMER_PROF, seconds)
        with suppress(ValueError, OSError):  # there is a lower limit already
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))


if __name__ == "__main__":
    _limit(float(sys.argv[1]))
    try:
        _exercise(sys.stdin.buffer.read())
    except Exception as error:  # ONNX Runtime's errors share no narrower class
        message = str(error)
        if not isinstance(error, LatentwatchError):
            message = (
                f"the model failed on a trial batch ({message[-300:].strip()}); "
                "give a file that `latentwatch train` wrote"
            )
        sys.stdout.buffer.write(message.encode(errors="replace"))
        sys.exit(1)
