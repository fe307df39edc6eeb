"""Looking back: SQL views, the report, explanations and comparisons."""
