"""The auction, budgets and frequency caps."""
