"""What every section of adloom.toml shares."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from adloom.schemas.errors import AdloomError
from adloom.schemas.times import parse_duration


class Section(BaseModel):
    """A table of settings, which is frozen and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)


def _check_duration(text: str) -> str:
    try:
        parse_duration(text)
    except AdloomError as error:
        raise ValueError(str(error)) from None
    return text


# Kept as the user's text, such as "5m"; `parse_duration` gives milliseconds.
Duration = Annotated[str, AfterValidator(_check_duration)]
