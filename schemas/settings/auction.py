"""`[auction]`: prices, floors, frequency caps and decision ids."""

from typing import Literal

from pydantic import Field, SecretStr

from adloom.schemas.messages import MAX_MICROS
from adloom.schemas.settings.section import Duration, Section

KEY_FILE = "decision.key"


class AuctionSettings(Section):
    """`[auction]`"""

    pricing: Literal["second", "first"] = "second"
    floor_micros: int = Field(default=0, ge=0, le=MAX_MICROS)
    min_p_click: float = Field(default=0, ge=0, le=1)
    slots_per_advertiser: int | None = Field(default=None, ge=1)
    # How long impressions of an ad with no cap are kept, so that a cap added later can count them.
    cap_memory: Duration = "1d"
    decision_lifetime: Duration = "1d"
    # Neither is ever dumped, so neither reaches a release or a snapshot.
    key: SecretStr | None = Field(default=None, exclude=True)
    key_file: str = Field(default=KEY_FILE, exclude=True)
