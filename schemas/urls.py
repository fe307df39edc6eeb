"""Addresses that browsers are sent to."""

from contextlib import suppress
from urllib.parse import quote, urlsplit

from adloom.schemas.errors import AdloomError, quoted

TRACKING_PATH = "/t"


def check_url(url: str) -> str | None:
    """An http or https address as a header can hold it, or None for an empty one."""
    if not (url := url.strip()):
        return None
    with suppress(ValueError):
        parts = urlsplit(escaped := quote(url, safe="%/:?#[]@!$&'()*+,;="))
        if url.isprintable() and parts.scheme in ("http", "https") and parts.hostname:
            return escaped
    raise AdloomError(
        f"{quoted(url)} is not a whole http or https address; write it like https://shop.example/7."
    )


def tracking_url(public_url: str, event_type: str, decision_id: str) -> str:
    return f"{public_url}{TRACKING_PATH}/{event_type}/{decision_id}"
