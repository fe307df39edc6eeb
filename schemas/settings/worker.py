"""`[worker]` and `[http]`: serving."""

from typing import Self

from pydantic import Field, SecretStr, field_validator, model_validator

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.section import Duration, Section
from adloom.schemas.shards import Shard
from adloom.schemas.urls import check_url


class WorkerSettings(Section):
    """`[worker]`"""

    deadline: Duration = "30s"  # a request older than this is answered `expired`, unscored
    max_pending: int = Field(default=256, ge=1)  # requests held in memory
    snapshot_every: Duration = "5m"
    shards: int = Field(default=1, ge=1, le=256)
    shard: int | None = Field(default=None, ge=0)  # this worker's, as `run --shard` gives it
    peer_url: str | None = None  # where other shards reach this worker, if not where it listens

    @property
    def own_shard(self) -> Shard:
        return Shard(self.shard or 0, self.shards)

    @field_validator("peer_url")
    @classmethod
    def _is_a_base(cls, url: str | None) -> str | None:
        if url and "@" in url:
            raise ValueError("workers send each other http.token, so leave out the user and password")
        return _base_url(url)

    @model_validator(mode="after")
    def _has_the_shard(self) -> Self:
        if (self.shard or 0) >= self.shards:
            raise ValueError(
                f"there is no shard {self.shard}, since worker.shards is {self.shards} and they count from 0"
            )
        return self


class HttpSettings(Section):
    """`[http]`"""

    host: str = "127.0.0.1"
    port: int = Field(default=8080, ge=0, le=65535)  # 0 takes any free port
    token: SecretStr | None = None  # needed to listen beyond loopback
    public_url: str | None = None  # where browsers reach the tracking routes

    @field_validator("public_url")
    @classmethod
    def _is_a_base(cls, url: str | None) -> str | None:
        return _base_url(url)


def _base_url(url: str | None) -> str | None:
    if url and ("?" in url or "#" in url):
        raise ValueError("paths are added to it, so leave out ? and #")
    try:
        return check_url(url.rstrip("/")) if url else None
    except AdloomError as error:
        raise ValueError(str(error).rstrip(".")) from None
