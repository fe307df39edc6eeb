"""The in-memory tables that other operators are built on."""
