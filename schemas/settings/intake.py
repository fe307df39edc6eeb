"""`[intake]`: input formats, checking, deduplication and the archive."""

from pathlib import Path

from pydantic import Field, ValidationInfo, field_validator

from adloom.schemas.messages import InputKind
from adloom.schemas.settings.kafka import Secret
from adloom.schemas.settings.mapping import Mapping
from adloom.schemas.settings.section import Duration, Section


class RegistrySettings(Section):
    """`[intake.schema_registry]`"""

    url: str = Field(pattern=r"^https?://[^@]+$")
    username: str | None = None
    password: Secret | None = None
    ca_file: Path | None = None
    patience: Duration = "5m"  # with a registry that is down, before the messages that need it are refused

    @field_validator("password", "ca_file")
    @classmethod
    def _from_project(cls, value: Secret | Path | None, info: ValidationInfo) -> Secret | Path | None:
        root: Path = (info.context or {}).get("root", Path())
        if isinstance(value, Secret):
            return Secret(file=str(root / Path(value.file).expanduser())) if value.file else value
        return value and root / value.expanduser()


class ArchiveSettings(Section):
    """`[intake.archive]`"""

    flush_interval: Duration = "2s"
    event_retention: Duration | None = None
    output_retention: Duration | None = None


class IntakeSettings(Section):
    """`[intake]`"""

    dedupe_horizon: Duration = "1h"
    future_tolerance: Duration = "10m"
    batch_size: int = Field(default=20_000, ge=1, le=1_000_000)
    linger_ms: int = Field(default=100, ge=1, le=1000)
    skip_lost_input: bool = False  # go on where Kafka no longer holds a position
    mapping: dict[InputKind, Mapping] = Field(default={})
    schema_registry: RegistrySettings | None = None
    archive: ArchiveSettings = ArchiveSettings()

    @field_validator("mapping")
    @classmethod
    def _check_mappings(cls, mappings: dict[InputKind, Mapping]) -> dict[InputKind, Mapping]:
        for kind, mapping in mappings.items():
            mapping.check(kind)
            if mapping.attributes and kind == "campaigns":
                raise ValueError("campaigns have no attributes; remove them from the mapping")
            if mapping.join or mapping.labels:
                raise ValueError(f"[[join]] and [labels] are for files; remove them for {kind}")
        return mappings
