"""Messages, Arrow schemas, settings and codecs."""
