"""A project's decision keys."""

import re
import secrets

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.settings.auction import KEY_FILE

_MIN_KEY_LENGTH = 32


def new_key() -> str:
    return secrets.token_urlsafe(32)


def read_keys(settings: Settings) -> list[str]:
    auction = settings.auction
    if auction.key is not None:
        place, text = "auction.key", auction.key.get_secret_value()
    else:
        file = settings.path(auction.key_file)
        if auction.key_file == KEY_FILE and not file.exists():
            return []
        try:
            place, text = str(file), file.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise AdloomError(f"cannot read {file}: {error.strerror}; mend auction.key_file.") from None
    keys = re.findall(r"[^\s,]+", text)
    if not keys or min(map(len, keys)) < _MIN_KEY_LENGTH:
        raise AdloomError(
            f"{place} must hold keys of at least {_MIN_KEY_LENGTH} characters; "
            "make one with `openssl rand -hex 32`."
        )
    return keys
