"""A project's settings: one file for each section of adloom.toml."""

from adloom.schemas.settings.load import load_settings as load_settings
from adloom.schemas.settings.project import Settings as Settings
