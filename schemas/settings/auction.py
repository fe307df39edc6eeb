"""`[auction]` and `[exploration]`: prices, charges, decision ids and the slots for new ads."""

from typing import Literal

from pydantic import Field, SecretStr, field_validator

from adloom.schemas.messages import MAX_MICROS
from adloom.schemas.settings.section import Duration, Section
from adloom.schemas.times import parse_duration

KEY_FILE = "decision.key"
_LONGEST_REPEAT_WINDOW = "180d"  # a decision id has room for no more


class AuctionSettings(Section):
    """`[auction]`"""

    pricing: Literal["second", "first"] = "second"
    floor_micros: int = Field(default=0, ge=0, le=MAX_MICROS)
    min_p_click: float = Field(default=0, ge=0, le=1)
    min_cpc_micros: int = Field(default=0, ge=0, le=MAX_MICROS)
    default_p_conversion: float = Field(default=0.02, gt=0, le=1)  # where the model predicts none
    slots_per_advertiser: int | None = Field(default=None, ge=1)
    # How long impressions of an ad with no cap are kept, so that a cap added later can count them.
    cap_memory: Duration = "1d"
    decision_lifetime: Duration = "1d"
    repeat_click_window: Duration = "0s"
    void_window: Duration = "60d"
    # Neither is ever dumped, so neither reaches a release or a snapshot.
    key: SecretStr | None = Field(default=None, exclude=True)
    key_file: str = Field(default=KEY_FILE, exclude=True)

    @field_validator("repeat_click_window")
    @classmethod
    def _fits_an_id(cls, window: str) -> str:
        if parse_duration(window) > parse_duration(_LONGEST_REPEAT_WINDOW):
            raise ValueError(f"it may be at most {_LONGEST_REPEAT_WINDOW}")
        return window


class ExplorationSettings(Section):
    """`[exploration]`"""

    share: float = Field(default=0, ge=0, le=1)  # of the slots
    impressions: int = Field(default=100, ge=1, le=10**9)  # an ad with fewer has little history
