"""A line in the log when a start is slow because kernels are not in Numba's cache."""

import logging

from numba.core import event

log = logging.getLogger(__name__)


class _Notice(event.Listener):  # type: ignore[misc]
    _is_given = False

    def on_start(self, _: event.Event) -> None:
        if not self._is_given:
            self._is_given = True
            log.info("Compiling kernels, which can take some minutes. Later starts load them from a cache.")

    def on_end(self, _: event.Event) -> None:
        pass


def announce_compiling() -> None:
    event.register("numba:compile", _Notice())
