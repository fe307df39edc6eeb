"""`[auction]`: prices, floors and decision ids."""

from pydantic import Field

from adloom.schemas.settings.section import Section


class AuctionSettings(Section):
    floor_micros: int = Field(0, ge=0)
