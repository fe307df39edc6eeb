"""Messages, Arrow schemas, settings and codecs."""

from typing import TYPE_CHECKING

from adloom.schemas.errors import AdloomError
from adloom.schemas.lazy import lazy_exports

if TYPE_CHECKING:
    from adloom.schemas.settings import load_settings

__all__ = ["AdloomError", "load_settings"]

__getattr__ = lazy_exports(__name__, {"load_settings": "settings"})
