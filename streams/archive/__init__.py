"""The archive: the log and the pipeline's outputs as immutable Parquet files."""

from adloom.streams.archive.archive import DATASETS, Archive, with_place
from adloom.streams.archive.files import ArchiveFile

__all__ = ["DATASETS", "Archive", "ArchiveFile", "with_place"]
