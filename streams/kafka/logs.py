"""librdkafka's log lines, without those that mean nothing and without floods."""

import logging
import re
import threading

# Harmless: producers and consumers warn of each other's settings, and a new broker asks for a retry.
_NOISE = ("CONFWARN", "Coordinator load in progress", "Not coordinator", "Coordinator not available")
# The client's name, its thread and the connection's age differ between reports of one fault.
_INCIDENTAL = re.compile(r"\[[^]]*\]|\(after [^)]*\)")
_QUIET_S = 10


class _RepeatFilter(logging.Filter):
    """A filter of repeats. While a broker is down, each client would report it many times a second."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()
        self._since = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if any(noise in text for noise in _NOISE):
            return False
        if record.levelno < logging.WARNING:
            return True
        if abs(record.created - self._since) > _QUIET_S:
            self._said, self._since = set(), record.created
        fault = _INCIDENTAL.sub("", text)
        is_new = fault not in self._said
        self._said.add(fault)
        return is_new


class _LastFatal(threading.local):
    """The reason of the fatal error that this thread logged last."""

    reason: str | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        if (text := record.getMessage()).startswith("FATAL "):
            self.reason = text.partition("Fatal error: ")[2] or text
        return True

    def take(self) -> str | None:
        reason, self.reason = self.reason, None
        return reason


last_fatal = _LastFatal()
librdkafka_log = logging.getLogger("adloom.librdkafka")
librdkafka_log.addFilter(last_fatal)
librdkafka_log.addFilter(_RepeatFilter())
