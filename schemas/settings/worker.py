"""`[worker]` and `[http]`: serving."""

from pydantic import Field, SecretStr

from adloom.schemas.settings.section import Duration, Section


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
