"""One request on its way through a worker."""

import asyncio
from dataclasses import dataclass, field

from adloom.schemas.requests import CheckedRequest


@dataclass(eq=False, slots=True)
class Receipt:
    """Whether Kafka has all that a job published. It can be kept without keeping the request."""

    delivered: bool = False


@dataclass(eq=False, slots=True)
class Job:
    """A request from its arrival until Kafka has its result."""

    request: CheckedRequest
    arrived_at: int
    reply: asyncio.Future[tuple[str, bytes]] | None = None  # an HTTP caller's: the status and the JSON
    receipt: Receipt = field(default_factory=Receipt)
