"""The archive: the log and the pipeline's outputs as immutable Parquet files."""

from adloom.streams.archive.archive import DATASETS as DATASETS
from adloom.streams.archive.archive import Archive as Archive
from adloom.streams.archive.archive import with_place as with_place
from adloom.streams.archive.files import ArchiveFile as ArchiveFile
