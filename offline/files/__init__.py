"""Reading people's files as messages: any usual format, through a mapping or by column names."""

from adloom.offline.files.mapped import Refused
from adloom.offline.files.mapping import Mapping, load_mapping
from adloom.offline.files.messages import read_encoded, read_messages

__all__ = ["Mapping", "Refused", "load_mapping", "read_encoded", "read_messages"]
