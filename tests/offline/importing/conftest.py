import json

import pytest

from adloom.offline.importing import import_files
from adloom.schemas.settings import Settings
from adloom.schemas.settings.mapping import Mapping
from adloom.storage.data_dir import Storage
from adloom.storage.imports import Segments


class Project:
    def __init__(self, folder, attributes):
        self.folder = folder
        self.settings = Settings(root=folder, attributes=attributes)
        self.segments = Segments(Storage(self.settings))

    def file(self, name, *rows):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text("\n".join(lines) + "\n")
        return self.folder / name

    def add(self, kind, *files, strict=False, **mapping):
        return import_files(self.settings, kind, files, Mapping(**mapping), strict=strict)

    def events(self, *columns, numbers=None):
        tables = self.segments.events(self.settings.attributes, numbers)
        return [tuple(row.values()) for table in tables for row in table.select(columns).to_pylist()]

    def stored(self):
        return [
            path
            for path in Storage(self.settings).list("imports")
            if "refused" not in path and "receipts" not in path
        ]


@pytest.fixture
def project(tmp_path, attributes):
    return Project(tmp_path, attributes)
