"""Messages in a schema registry's framing: a zero byte, the schema's id, then Avro or JSON."""

import io
import json
import time
from collections.abc import Callable
from typing import Any

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.intake import RegistrySettings

FRAME_BYTES = 5
_TIMEOUT_S = 5
_ASK_AGAIN_S = 1

AvroReader = Callable[[bytes], Any]


class RegistryUnavailable(Exception):
    """The registry did not answer. The message may be sound, so it is tried again and never refused."""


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
        config: dict[str, Any] = {"url": settings.url, "timeout": _TIMEOUT_S, "max.retries": 0}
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
        # Schemas just found unusable, so that a flood of their messages is not a flood of requests.
        self._unusable: dict[int, str] = {}
        self._unusable_since = time.monotonic()

    def read(self, data: bytes) -> Any:
        """An Avro message as Python values, or the bytes of a JSON one."""
        schema_id = int.from_bytes(data[1:FRAME_BYTES], "big")
        if schema_id not in self._readers:
            self._fetch(schema_id)
        return self._readers[schema_id](data[FRAME_BYTES:])

    def _fetch(self, schema_id: int) -> None:
        if (now := time.monotonic()) - self._unusable_since > _ASK_AGAIN_S:
            self._unusable, self._unusable_since = {}, now
        if schema_id in self._unusable:
            raise AdloomError(self._unusable[schema_id])
        try:
            self._readers[schema_id] = self._reader(schema_id)
        except AdloomError as error:
            self._unusable[schema_id] = str(error)
            raise

    def _reader(self, schema_id: int) -> AvroReader:
        schema = self._ask(f"schema {schema_id}", lambda: self._client.get_schema(schema_id))
        if schema.schema_type == "JSON":
            return bytes
        if schema.schema_type not in (None, "AVRO"):
            raise AdloomError(f"schema {schema_id} is {schema.schema_type}; send Avro or JSON.")
        try:
            parsed = self._parse(schema, {}, set())
        except (ValueError, KeyError, TypeError, self._avro.schema.SchemaParseException) as error:
            raise AdloomError(f"schema {schema_id} is not valid Avro ({error}); register it again.") from None
        return lambda payload: self._decode(schema_id, parsed, payload)

    def _parse(self, schema: Any, named: dict[str, Any], seen: set[tuple[str, int]]) -> Any:
        for reference in schema.references or ():
            if (version := (reference.subject, reference.version)) not in seen:
                seen.add(version)
                found = self._ask(f"subject {reference.subject}", self._client.get_version, *version)
                self._parse(found.schema, named, seen)
        return self._avro.parse_schema(json.loads(schema.schema_str), named)

    def _decode(self, schema_id: int, schema: Any, payload: bytes) -> Any:
        stream = io.BytesIO(payload)
        try:
            value = self._avro.schemaless_reader(stream, schema, None)
        except Exception as error:  # fastavro has no error class of its own for bad bytes
            raise AdloomError(
                f"the bytes are not Avro of schema {schema_id} ({error!r:.100}); check the producer."
            ) from None
        if stream.tell() < len(payload):
            raise AdloomError(
                f"bytes follow the Avro record of schema {schema_id}; send one record a message."
            )
        return value

    def _ask(self, what: str, request: Callable[..., Any], *arguments: object) -> Any:
        try:
            return request(*arguments)
        except Exception as error:  # the client passes on whatever its HTTP library raises
            # The registry's own codes for a missing subject, version and schema; a bare 404 is a wrong URL.
            if getattr(error, "error_code", None) in (40401, 40402, 40403):
                raise AdloomError(
                    f"the schema registry has no {what}; check the producer's registry."
                ) from None
            raise RegistryUnavailable(
                f"The schema registry did not give {what} ({error}); check intake.schema_registry."
            ) from error
