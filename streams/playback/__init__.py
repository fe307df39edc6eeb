"""Running past traffic again: recordings, replay, and the state behind a past result."""
