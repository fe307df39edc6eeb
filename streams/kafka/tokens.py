"""The user's own source of SASL tokens, as `kafka.token_callback` names it."""

import pkgutil
import runpy
from collections.abc import Callable
from functools import cache
from typing import Any

from adloom.schemas.errors import AdloomError


@cache
def token_callback(name: str) -> Callable[[str], Any]:
    """The function, as librdkafka calls it."""
    place, _, attribute = name.rpartition(":")
    try:
        function = runpy.run_path(place)[attribute] if place.endswith(".py") else pkgutil.resolve_name(name)
    except Exception as error:
        raise AdloomError(f"kafka.token_callback {name} cannot be loaded ({error!r}): mend it.") from None

    def ask(config: str) -> Any:
        try:
            found = function(config)
        except Exception as error:
            raise AdloomError(f"kafka.token_callback {name} failed ({error!r}): mend it.") from None
        match found:
            case (str(), int() | float(), *_):
                return tuple(found)
        raise AdloomError(f"kafka.token_callback {name} must return a token and its expiry in epoch seconds.")

    return ask
