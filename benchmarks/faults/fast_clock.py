"""Environments for processes whose clock can be set three days fast."""

import os
import signal
from pathlib import Path

from adloom.streams.local.pipeline import Pipeline


def environment(fast: bool = False) -> dict[str, str]:
    own = {"PYTHONPATH": str(Path(__file__).with_name("clock"))}
    return dict(os.environ) | own | ({"START_WITH_FAST_CLOCK": "1"} if fast else {})


def flip(pipeline: Pipeline) -> None:
    """Sets a right clock fast, and a fast one right."""
    pipeline.process.send_signal(signal.SIGUSR1)
