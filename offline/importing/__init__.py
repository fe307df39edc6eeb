"""Adding files of past ads and events to the archive."""

from adloom.offline.importing.importer import import_files
from adloom.offline.importing.report import ImportReport

__all__ = ["ImportReport", "import_files"]
