"""Reading people's files as messages: any usual format, through a mapping or by column names."""

from adloom.offline.importing.files.messages import read_encoded as read_encoded
from adloom.offline.importing.files.messages import read_messages as read_messages
