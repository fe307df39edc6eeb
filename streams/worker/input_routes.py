"""`POST /events`, `/ads` and `/campaigns`: intake's checks, and then the topics that any producer uses."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import msgspec
from aiohttp import web

from adloom.operators.intake import verified
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.decisions import Signer
from adloom.schemas.errors import AdloomError, TooLarge
from adloom.schemas.messages import INPUTS, Accepted, Fault, InputKind, Problem, parse_json
from adloom.schemas.settings import Settings
from adloom.storage.clock import now_ms
from adloom.streams.client import KEY_FIELDS
from adloom.streams.http import SLOW_CLIENT_S, error_response, json_response, read_body
from adloom.streams.kafka.outbox import Outbox
from adloom.streams.worker import metrics

MAX_BODY_BYTES, MAX_MESSAGES = 4 << 20, 10_000
_MOST_AT_ONCE = 32  # bodies in memory
_DELIVERY_S = 10
_AT_A_TIME = 256  # messages that are checked or sent in one go, while requests wait for the interpreter


class _Judged(NamedTuple):
    messages: list[tuple[bytes, str | None]]  # each with its key
    faults: list[Fault]


class InputRoutes:
    def __init__(self, settings: Settings) -> None:
        self._kafka, self._has_token = settings.kafka, bool(settings.http.token)
        self._decoder = Decoder(settings.attributes, settings.intake, compiled=False)
        self._signer = Signer.from_settings(settings)
        self._outbox = Outbox(settings.kafka, _DELIVERY_S)
        self._checker = ThreadPoolExecutor(1, "inputs")
        self._places = asyncio.Semaphore(_MOST_AT_ONCE)

    @property
    def routes(self) -> list[web.RouteDef]:
        return [web.post(f"/{kind}", partial(self._post, kind)) for kind in INPUTS]

    async def _post(self, kind: InputKind, http: web.Request) -> web.Response:
        # With no token, any page that the developer opens could otherwise send ads to their machine.
        if not self._has_token and http.headers.get("Sec-Fetch-Site") == "cross-site":
            return error_response(403, "Pages of other sites may not send messages; call this from a server.")
        try:
            body = await read_body(http, MAX_BODY_BYTES)
            if self._places.locked():
                return error_response(503, "The worker has too many messages waiting; try again.")
            async with self._places:
                loop = asyncio.get_running_loop()
                return await self._send(
                    kind, await loop.run_in_executor(self._checker, self._judge, kind, body)
                )
        except (TimeoutError, ConnectionError):
            return error_response(408, f"The body was not all sent within {SLOW_CLIENT_S} seconds.")
        except web.HTTPRequestEntityTooLarge:
            return error_response(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB; send it in parts.")
        except AdloomError as error:
            return error_response(413 if isinstance(error, TooLarge) else 400, str(error))

    def _judge(self, kind: InputKind, body: bytes) -> _Judged:
        values, judged = _split(body), _Judged([], [])
        for first in range(0, len(values), _AT_A_TIME):
            part = values[first : first + _AT_A_TIME]
            decoded = self._decoder.decode(kind, part, now_ms())
            decoded = verified(decoded, self._signer) if kind == "events" else decoded
            keys = dict(
                zip(decoded.sources.tolist(), decoded.table[KEY_FIELDS[kind]].to_pylist(), strict=True)
            )
            judged.messages.extend((value, keys.get(index)) for index, value in enumerate(part))
            judged.faults.extend(Fault(first + each.index, each.reason) for each in decoded.refusals)
        return judged

    async def _send(self, kind: InputKind, judged: _Judged) -> web.Response:
        messages, faults = judged
        if faults:
            first = min(faults, key=lambda fault: fault.index)
            why = f"Nothing was sent, as message {first.index} is bad: {first.reason}"
            return json_response(400, Problem(why, sorted(faults, key=lambda fault: fault.index)))
        topic, deliveries = self._kafka.topic_name(kind), []
        for number, (value, key) in enumerate(messages, 1):
            deliveries.append(self._outbox.send(topic, value, key))
            if number % _AT_A_TIME == 0:
                await asyncio.sleep(0)
        if errors := [error for delivery in deliveries if (error := await delivery)]:
            return error_response(
                503,
                f"Kafka did not confirm {len(errors):,} of {len(messages):,} messages ({errors[0].str()}); "
                "send them all again.",
            )
        metrics.posted.labels(kind).inc(len(messages))
        return json_response(202, Accepted(len(messages)))


def _split(body: bytes) -> list[bytes]:
    """The JSON of each message of a body, which is one object or a list."""
    try:
        given = parse_json(body)
        messages = given if isinstance(given, list) else [given]
        if len(messages) > MAX_MESSAGES:
            raise TooLarge(f"The list has {len(messages):,} messages; send at most {MAX_MESSAGES:,}.")
        return list(map(msgspec.json.encode, messages))
    except (ValueError, RecursionError) as error:
        raise AdloomError(f"The body is not JSON ({error}); send one object, or a list of them.") from None
