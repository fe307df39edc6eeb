"""Analysis of past traffic: SQL views, the report, explanations and comparisons."""
