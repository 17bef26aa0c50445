"""`latentwatch demo`."""

from typing import Annotated

from typer import Option


def demo(
    keep_running: Annotated[
        bool, Option("--keep-running", help="Go on streaming until Ctrl-C.")
    ] = False,
    seconds: Annotated[float, Option(min=1, help="How long one shift of the plant takes.")] = 25,
    port: Annotated[int, Option(min=0, max=65535, help="Default: any that is free.")] = 0,
) -> None:
    """Train on a simulated plant, serve the model, stream the plant and show what is flagged."""
    from latentwatch_cli.demo_plant import run_demo

    run_demo(seconds, port, keep_running)
