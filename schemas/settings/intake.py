"""`[intake]`: checking, deduplication and the archive."""

from adloom.schemas.settings.section import Duration, Section


class IntakeSettings(Section):
    dedupe_horizon: Duration = "1h"
