"""One request on its way through a worker."""

import asyncio
from dataclasses import dataclass

from adloom.schemas.requests import CheckedRequest

_PLACE_BYTES = 16 << 10


@dataclass(eq=False, slots=True)
class Receipt:
    """What is known of a job's progress. It can be kept without keeping the request."""

    size: int = 0  # of the request's JSON
    is_aside: bool = False  # it waits for the log, and meanwhile takes no place
    is_refused: bool = False  # for want of time
    delivered: bool = False  # Kafka has all that it published

    @property
    def places(self) -> int:
        """How many it takes of `worker.max_pending`, which so bounds bytes too."""
        return 1 + self.size // _PLACE_BYTES


@dataclass(eq=False, slots=True)
class Job:
    """A request from its arrival until Kafka has its result."""

    request: CheckedRequest
    arrived_at: int
    receipt: Receipt
    reply: asyncio.Future[tuple[str, bytes]] | None = None  # an HTTP caller's: the status and the JSON
    wanted_until: int | None = None  # by the worker that passed it on, which then answers it otherwise
