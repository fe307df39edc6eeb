"""Adding files of past ads and events to the archive."""

from adloom.offline.importing.importer import import_files as import_files
from adloom.offline.importing.report import ImportReport as ImportReport
