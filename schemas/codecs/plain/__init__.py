"""Events in plain JSON, read straight into Arrow columns with no Python object for a field.

A message is taken only if the full parser would accept it and give the same row. That parser gets the rest.
"""
