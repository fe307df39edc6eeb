"""`[feature_store]`: how features are kept and checked."""

from pydantic import Field

from adloom.schemas.settings.section import Duration, Section


class FeatureSettings(Section):
    """`[feature_store]`"""

    memory_limit_mb: float = Field(default=4096, gt=0)  # for the state of one aggregate
    keep_warm: Duration = "1h"  # a replaced version keeps its state this long, for rollback
    log_share: float = Field(default=0.01, ge=0, le=1)  # of requests, whose served values are logged
