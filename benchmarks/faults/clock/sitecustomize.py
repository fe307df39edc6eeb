"""Python's wall clock, which SIGUSR1 sets three days fast or right again. It works through PYTHONPATH."""

import os
import signal
import time

_real_ns, _is_fast = time.time_ns, "START_WITH_FAST_CLOCK" in os.environ


def _flip(*_: object) -> None:
    global _is_fast
    _is_fast = not _is_fast


time.time_ns = lambda: _real_ns() + _is_fast * 3 * 86_400 * 10**9
time.time = lambda: time.time_ns() / 1e9
signal.signal(signal.SIGUSR1, _flip)
