"""`[retrieval]`: the index and its scan."""

from pydantic import Field

from adloom.schemas.settings.section import Section


class RetrievalSettings(Section):
    k: int = Field(200, ge=1, le=2000)
    bid_weight: float = Field(1.0, ge=0)
