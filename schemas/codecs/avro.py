"""Messages in a schema registry's framing: a zero byte, the schema's id, then Avro or JSON."""

import io
import json
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, TypeVar

from adloom.schemas.codecs.avro_sizes import AvroSizer
from adloom.schemas.errors import AdloomError, TooLarge
from adloom.schemas.settings.intake import RegistrySettings
from adloom.schemas.threads import in_daemon_thread
from adloom.schemas.times import parse_duration

FRAME_BYTES = 5
_TIMEOUT_S = 5  # how long intake waits at a time
_FETCH_S = 60  # how long a slow fetch goes on beside it
_ASK_AGAIN_S = 1
_ODD_PATIENCE_S = 10  # for a registry that is up, and still does not give a schema
_CALM_S = 60  # with no failure for this long after it was due to be asked, patience starts afresh
_MAX_SCHEMA_ID = 2**31 - 1
_MISSING = (40401, 40402, 40403)  # the registry's own codes for a subject, a version and a schema
_NOT_NOW = (401, 403, 407, 408, 429)  # statuses that say nothing of the schema

T = TypeVar("T")
AvroReader = Callable[[bytes], Any]


class RegistryUnavailable(Exception):
    """The registry did not give a schema. The message may be sound, so it is tried again for a while."""


class Registry:
    """Decodes with the writer's schema, which is fetched once for each id."""

    def __init__(self, settings: RegistrySettings) -> None:
        try:
            from confluent_kafka.schema_registry import SchemaRegistryClient

            import fastavro  # isort: skip
        except ImportError as error:
            raise AdloomError(
                f"intake.schema_registry needs {error.name}; install adloom with its `avro` extra."
            ) from None
        config: dict[str, Any] = {"url": settings.url, "timeout": _FETCH_S, "max.retries": 0}
        if settings.username is not None:
            password = settings.password.read("intake.schema_registry.password") if settings.password else ""
            config["basic.auth.user.info"] = f"{settings.username}:{password}"
        if settings.ca_file is not None:
            config["ssl.ca.location"] = str(settings.ca_file)
        try:
            self._client = SchemaRegistryClient(config)
        except (OSError, ValueError) as error:
            raise AdloomError(
                f"intake.schema_registry cannot be used ({error}); mend that setting."
            ) from None
        self._avro = fastavro
        self._readers: dict[int, AvroReader] = {}
        self._patience_s = parse_duration(settings.patience) / 1000
        # Schemas just found unusable, why and until when, so that their messages do not each cost a request.
        self._unusable: dict[int, tuple[str, float]] = {}
        # Those not yet done, with their starts.
        self._fetches: dict[int, tuple[Future[AvroReader], float]] = {}
        # The start and the end of the present spell of failures, by whether the registry is up.
        self._failing: dict[bool, tuple[float, float]] = {}
        for name, zone in (("timestamp", UTC), ("local-timestamp", None)):
            fastavro.read.LOGICAL_READERS.setdefault(f"long-{name}-nanos", _nanos_reader(zone))

    def read(self, data: bytes) -> Any:
        """An Avro message as Python values, or the bytes of a JSON one."""
        schema_id = int.from_bytes(data[1:FRAME_BYTES], "big")
        if schema_id not in self._readers:
            self._fetch(schema_id)
        return self._readers[schema_id](data[FRAME_BYTES:])

    def _fetch(self, schema_id: int) -> None:
        if schema_id > _MAX_SCHEMA_ID:
            raise AdloomError(f"no registry has a schema id as large as {schema_id}; check the producer.")
        started = time.monotonic()
        self._unusable = {each: held for each, held in self._unusable.items() if held[1] > started}
        if schema_id in self._unusable:
            raise AdloomError(self._unusable[schema_id][0])
        try:
            self._readers[schema_id] = self._patiently(schema_id)
        except AdloomError as error:
            now = time.monotonic()
            self._unusable[schema_id] = str(error), now + _ASK_AGAIN_S + 3 * (now - started)
            raise

    def _patiently(self, schema_id: int) -> AvroReader:
        """One clock runs for all ids, so that many which fail hold up logging no longer than one."""
        started = time.monotonic()
        self._fetches = {each: held for each, held in self._fetches.items() if started - held[1] < _FETCH_S}
        if schema_id not in self._fetches:
            self._fetches[schema_id] = in_daemon_thread(self._reader, schema_id), started
        fetch, began = self._fetches.pop(schema_id)
        try:
            reader = _awaited(fetch)
        except RegistryUnavailable as error:
            if not fetch.done():
                self._fetches[schema_id] = fetch, began
            is_up = _is_a_reply(error.__cause__) or self._is_up()
            since, last = self._failing.get(is_up, (started, started))
            since, now = (since if started - last < _CALM_S else started), time.monotonic()
            self._failing[is_up] = since, now
            if now - since < min(self._patience_s, _ODD_PATIENCE_S if is_up else self._patience_s):
                raise
            raise AdloomError(f"{error} Once that is mended, send the message again.") from None
        self._failing.pop(False, None)
        return reader

    def _is_up(self) -> bool:
        """Whether it answers for another schema."""
        self._client.clear_caches()
        known = min(self._readers, default=1)
        try:
            _awaited(in_daemon_thread(self._ask, "a schema", self._client.get_schema, known))
        except RegistryUnavailable:
            return False
        except AdloomError:
            pass
        return True

    def _reader(self, schema_id: int) -> AvroReader:
        schema = self._ask(f"schema {schema_id}", self._client.get_schema, schema_id)
        if schema.schema_type == "JSON":
            return bytes
        if schema.schema_type not in (None, "AVRO"):
            raise AdloomError(f"schema {schema_id} is {schema.schema_type}; send Avro or JSON.")
        named: dict[str, Any] = {}
        try:
            # Only a record keeps the types that it refers to, and one of a single field has the same bytes.
            fields = [{"name": "value", "type": self._parse(schema, named, set())}]
            parsed = self._avro.parse_schema({"type": "record", "name": "_Message", "fields": fields}, named)
        except (AdloomError, RegistryUnavailable):
            raise
        except Exception as error:  # fastavro trusts a schema's shape
            raise AdloomError(f"schema {schema_id} is not valid Avro ({error}); register it again.") from None
        return lambda payload: self._decode(schema_id, parsed, named, payload)

    def _parse(self, schema: Any, named: dict[str, Any], seen: set[tuple[str, int]]) -> Any:
        """The schema's JSON. Those that it refers to are parsed into `named`."""
        for reference in schema.references or ():
            if (version := (reference.subject, reference.version)) not in seen:
                seen.add(version)
                found = self._ask(f"subject {reference.subject}", self._client.get_version, *version)
                self._avro.parse_schema(self._parse(found.schema, named, seen), named)
        return json.loads(schema.schema_str)

    def _decode(self, schema_id: int, schema: Any, named: dict[str, Any], payload: bytes) -> Any:
        stream = io.BytesIO(payload)
        try:
            AvroSizer(named, payload).check(schema)
            record: Any = self._avro.schemaless_reader(stream, schema, None)
        except TooLarge:
            raise
        except Exception as error:  # fastavro has no error class of its own for bad bytes
            raise AdloomError(
                f"the bytes are not Avro of schema {schema_id} ({error!r:.100}); check the producer."
            ) from None
        if stream.tell() < len(payload):
            raise AdloomError(
                f"bytes follow the Avro record of schema {schema_id}; send one record a message."
            )
        return record["value"]

    def _ask(self, what: str, request: Callable[..., Any], *arguments: object) -> Any:
        try:
            return request(*arguments)
        except Exception as error:  # the client passes on whatever its HTTP library raises
            if getattr(error, "error_code", None) in _MISSING:
                raise AdloomError(
                    f"the schema registry has no {what}; check the producer's registry."
                ) from None
            raise RegistryUnavailable(
                f"The schema registry did not give {what} ({error!s:.200}); check intake.schema_registry."
            ) from error


def _awaited(outcome: Future[T]) -> T:
    """The client's own timeout is for each read, so a reply that drips is left behind in its thread."""
    try:
        return outcome.result(_TIMEOUT_S)
    except TimeoutError:
        raise RegistryUnavailable(
            f"The schema registry did not answer in {_TIMEOUT_S} s; check intake.schema_registry."
        ) from None


def _is_a_reply(error: BaseException | None) -> bool:
    """Whether a request was turned down for good, or answered with something that is no schema."""
    status = getattr(error, "http_status_code", 500)
    is_unreadable = isinstance(error, ValueError | LookupError | AttributeError | TypeError)
    return is_unreadable or (status < 500 and status not in _NOT_NOW)


def _nanos_reader(zone: tzinfo | None) -> Callable[..., datetime]:
    epoch = datetime(1970, 1, 1, tzinfo=zone)
    return lambda nanos, *_: epoch + timedelta(microseconds=nanos // 1000)
