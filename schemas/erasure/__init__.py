"""Erased users: the record of them, and how rows lose them."""
