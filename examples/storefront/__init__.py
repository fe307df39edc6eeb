"""A shop with sponsored search, which talks to adloom over HTTP alone."""
