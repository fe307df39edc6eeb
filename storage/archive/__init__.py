"""The archive: the log and the pipeline's outputs as immutable Parquet files."""

from adloom.storage.archive.archive import DATASETS as DATASETS
from adloom.storage.archive.archive import Archive as Archive
from adloom.storage.archive.archive import with_place as with_place
from adloom.storage.archive.files import ArchiveFile as ArchiveFile
