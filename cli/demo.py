"""`adloom demo`."""

import logging
import os
import sys
import time
from functools import partial

import typer

from adloom.cli import common
from adloom.cli.common import Json, emit, print_table, progress, project

app = typer.Typer()


@app.command()
def demo(as_json: Json = False) -> None:
    """See everything on simulated traffic. It starts its own broker unless --brokers names one."""
    started = time.monotonic()
    from adloom.offline.demo import Narrator, run_demo

    logger = logging.getLogger("adloom")
    if logger.level == logging.INFO:
        logger.setLevel(logging.WARNING)
        # Training's advice is about settings that the demo chose, to be quick.
        logging.getLogger("adloom.offline.training.trainer").setLevel(logging.ERROR)
    story = sys.stderr if as_json else sys.stdout
    narrator = Narrator(partial(print, file=story, flush=True), partial(print_table, file=story), progress)
    external = common.options.overrides["kafka.brokers"] or os.environ.get("ADLOOM_KAFKA_BROKERS")
    figures = run_demo(narrator, project().kafka if external else None)
    figures["seconds"] = round(time.monotonic() - started, 1)
    if as_json:
        emit(figures)
    else:
        print(
            f"\nDone in {figures['seconds']:.0f} s, kernel {figures['kernel']}. Next: adloom init my-project"
        )
