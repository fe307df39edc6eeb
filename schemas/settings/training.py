"""`[training]`: the models' shapes and how they are fitted."""

from adloom.schemas.settings.section import Section


class TrainingSettings(Section):
    seed: int = 0
