"""What every section of adloom.toml shares."""

from datetime import date
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from adloom.schemas.errors import AdloomError
from adloom.schemas.times import parse_duration, parse_time


class Section(BaseModel):
    """A table of settings, which is frozen and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)


def _check_duration(text: str) -> str:
    try:
        parse_duration(text)
    except AdloomError as error:
        raise ValueError(str(error)) from None
    return text


def _time(value: object) -> int:
    try:
        return parse_time(value.isoformat() if isinstance(value, date) else value)
    except AdloomError as error:
        raise ValueError(str(error)) from None


# Epoch milliseconds, from those, from text or from one of TOML's own dates.
Time = Annotated[int, BeforeValidator(_time)]
# Kept as the user's text, such as "5m"; `parse_duration` gives milliseconds.
Duration = Annotated[str, AfterValidator(_check_duration)]
