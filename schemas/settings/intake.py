"""`[intake]`: input formats, checking, deduplication and the archive."""

from pathlib import Path
from typing import Any, Literal

from msgspec import structs
from pydantic import Field, ValidationInfo, field_validator

from adloom.schemas.errors import quoted, suggestion
from adloom.schemas.messages import INPUTS, InputKind
from adloom.schemas.settings.kafka import Secret
from adloom.schemas.settings.section import Duration, Section


class FieldMapping(Section):
    """`[intake.mapping.TOPIC]`. Keys are adloom's fields, such as `user_id` or `attributes.country`."""

    fields: dict[str, str] = Field(default={})
    values: dict[str, dict[str, Any]] = Field(default={})
    defaults: dict[str, Any] = Field(default={})
    time_unit: Literal["s", "ms", "us", "ns"] = "ms"

    @field_validator("fields", "values", "defaults", mode="before")
    @classmethod
    def _dot_attributes(cls, table: Any) -> Any:
        """TOML reads an unquoted `attributes.country` as a table."""
        if isinstance(table, dict) and isinstance(nested := table.get("attributes"), dict):
            rest = {name: value for name, value in table.items() if name != "attributes"}
            return rest | {f"attributes.{name}": value for name, value in nested.items()}
        return table


class RegistrySettings(Section):
    url: str = Field(pattern=r"^https?://[^@]+$")
    username: str | None = None
    password: Secret | None = None
    ca_file: Path | None = None

    @field_validator("password", "ca_file")
    @classmethod
    def _from_project(cls, value: Secret | Path | None, info: ValidationInfo) -> Secret | Path | None:
        root: Path = (info.context or {}).get("root", Path())
        if isinstance(value, Secret):
            return Secret(file=str(root / Path(value.file).expanduser())) if value.file else value
        return value and root / value.expanduser()


class ArchiveSettings(Section):
    flush_interval: Duration = "2s"
    event_retention: Duration | None = None
    output_retention: Duration | None = None


class IntakeSettings(Section):
    dedupe_horizon: Duration = "1h"
    future_tolerance: Duration = "10m"
    batch_size: int = Field(default=20_000, ge=1, le=1_000_000)
    linger_ms: int = Field(default=100, ge=1, le=1000)
    mapping: dict[InputKind, FieldMapping] = Field(default={})
    schema_registry: RegistrySettings | None = None
    archive: ArchiveSettings = ArchiveSettings()

    @field_validator("mapping")
    @classmethod
    def _check_targets(cls, mappings: dict[InputKind, FieldMapping]) -> dict[InputKind, FieldMapping]:
        for kind, mapping in mappings.items():
            known = [field.name for field in structs.fields(INPUTS[kind])]
            for target in (*mapping.fields, *mapping.values, *mapping.defaults):
                if ("attributes" if target.startswith("attributes.") else target) not in known:
                    cure = suggestion(target, known) or f"; use one of {', '.join(known)}"
                    raise ValueError(f"{kind} have no field {quoted(target)}{cure}")
        return mappings
