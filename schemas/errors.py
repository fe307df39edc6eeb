"""The errors that a user is meant to read: one sentence, with the place and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class AdloomError(Exception):
    """A failed check or operation. The command line exits with status 1."""


class TooLarge(AdloomError):
    """Input that is past a stated limit of size."""


class Terminated(KeyboardInterrupt):
    """SIGTERM. It unwinds as Ctrl-C does, and ends a prompt too."""


class UsageError(AdloomError):
    """A wrong call. The command line exits with status 2."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A clause that offers the nearest known name, or nothing when none is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(name.casefold(), by_folded, n=1)
    return f"; did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def quoted(value: object, limit: int = 80) -> str:
    """A value as an error quotes it, cut so that a huge one cannot swell the message."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def check_format(what: str, found: object, supported: int) -> None:
    """Refuse stored data that this version cannot be sure to read whole."""
    if not isinstance(found, int) or not 1 <= found <= supported:
        raise AdloomError(
            f"{what} has format {quoted(found)}, and this adloom reads up to {supported}; upgrade adloom."
        )
