"""Handlers of Ctrl-C and SIGTERM, which unwind a command so that it removes its temporary files."""

import os
import signal
import sys
import threading
from functools import cache

from adloom.schemas.errors import Terminated


@cache
def unwind_on_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it
    signal.signal(signal.SIGTERM, _terminate)
    heard, written = os.pipe()
    os.set_blocking(written, False)
    signal.set_wakeup_fd(written)
    threading.Thread(target=_interrupt_queries, args=(heard,), daemon=True).start()


def _terminate(*_: object) -> None:
    raise Terminated


def _interrupt_queries(heard: int) -> None:
    """Python runs no handler until DuckDB returns."""
    while os.read(heard, 1):
        if "duckdb" in sys.modules:
            from adloom.offline.duck import interrupt_queries

            interrupt_queries()
