"""`[worker]` and `[http]`: serving."""

from pydantic import Field, SecretStr, field_validator

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.section import Duration, Section
from adloom.schemas.urls import check_url


class WorkerSettings(Section):
    """`[worker]`"""

    deadline: Duration = "30s"  # a request older than this is answered `expired`, unscored
    max_pending: int = Field(default=256, ge=1)  # requests held in memory
    snapshot_every: Duration = "5m"


class HttpSettings(Section):
    """`[http]`"""

    host: str = "127.0.0.1"
    port: int = Field(default=8080, ge=0, le=65535)  # 0 takes any free port
    token: SecretStr | None = None  # needed to listen beyond loopback
    public_url: str | None = None  # where browsers reach the tracking routes

    @field_validator("public_url")
    @classmethod
    def _is_a_base(cls, url: str | None) -> str | None:
        if url and ("?" in url or "#" in url):
            raise ValueError("paths are added to it, so leave out ? and #")
        try:
            return check_url(url.rstrip("/")) if url else None
        except AdloomError as error:
            raise ValueError(str(error).rstrip(".")) from None
