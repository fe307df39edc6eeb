"""Intake: from a team's topics to the checked, deduplicated log, and from the log to the archive."""

from adloom.streams.intake.run import run_intake as run_intake
