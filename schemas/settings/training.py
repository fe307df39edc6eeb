"""`[training]`: the rows, the models' shapes and how they are fitted."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from adloom.schemas.settings.section import Duration, Section, Time
from adloom.schemas.times import parse_duration


class FitSettings(Section):
    """The settings of fitting that both models have."""

    epochs: int = Field(default=50, ge=1)  # at most: fitting stops when validation no longer improves
    batch_size: int = Field(default=1024, ge=16)
    learning_rate: float = Field(default=0.003, gt=0)
    weight_decay: float = Field(default=0.1, ge=0)
    id_learning_rate: float = Field(default=0.05, gt=0)
    id_prior: float = Field(default=3, ge=0)

    def slowed(self, share: float) -> Self:
        rates = {name: share * getattr(self, name) for name in ("learning_rate", "id_learning_rate")}
        return self.model_copy(update=rates)


class RetrieverSettings(FitSettings):
    """`[training.retriever]`"""

    dim: int = Field(default=64, ge=8, le=256, multiple_of=8)
    experts: int = Field(default=4, ge=1, le=8)
    history: int = Field(default=16, ge=1, le=64)
    temperature: float = Field(default=0.1, gt=0)
    negatives: int = Field(default=256, ge=8)
    dropout: float = Field(default=0.3, ge=0, lt=1)
    id_dropout: float = Field(default=0.1, ge=0, lt=1)
    history_dropout: float = Field(default=0, ge=0, lt=1)
    popularity: float = Field(default=1, ge=0)
    live_terms: int = Field(default=8, ge=0, le=8)
    gate_dropout: float = Field(default=0.1, ge=0, lt=1)
    balance: float = Field(default=0.001, ge=0)


class RankerSettings(FitSettings):
    """`[training.ranker]`"""

    batch_size: int = Field(default=512, ge=16)
    id_prior: float = Field(default=60, ge=0)
    dim: int = Field(default=16, ge=4, le=256)
    layers: int = Field(default=2, ge=1, le=16)
    tokens: int = Field(default=8, ge=2, le=256)
    rank: int = Field(default=8, ge=1, le=256)
    hidden: int = Field(default=64, ge=8, le=16384)
    request_hidden: int = Field(default=64, ge=8, le=16384)
    history: int = Field(default=8, ge=1, le=64)
    bias: bool = False
    prune: float = Field(default=0, ge=0, le=0.95)
    module: str | None = None

    @model_validator(mode="after")
    def _check_module(self) -> Self:
        if self.module is not None and not re.fullmatch(r".+\.py:[^\W\d]\w*", self.module):
            raise ValueError('module names a file and a class in it, as in "my_ranker.py:Ranker"')
        if self.module and self.prune:
            raise ValueError("prune is for Wukong; remove it, or the module")
        return self


class FollowSettings(Section):
    """`[training.follow]`"""

    every: Duration = "1h"
    min_clicks: int = Field(default=100, ge=10)
    learning_rate_share: float = Field(default=0.1, gt=0, le=1)
    half_life: Duration = "7d"
    keep: Duration = "7d"

    @field_validator("every", "half_life")
    @classmethod
    def _check_length(cls, text: str) -> str:
        if parse_duration(text) < 1000:
            raise ValueError("must be at least 1s")
        return text


class TrainingSettings(Section):
    """`[training]`"""

    seed: int = Field(default=0, ge=0, lt=2**31)
    split: Literal["time", "user"] = "time"
    validation_share: float = Field(default=0.1, gt=0, le=0.4)
    test_share: float = Field(default=0.2, gt=0, le=0.4)
    validation_from: Time | None = None
    test_from: Time | None = None
    lookback: Duration | None = None
    delay: Duration = "0s"
    click_window: Duration = "30m"
    conversion_window: Duration = "1d"
    conversion_types: tuple[str, ...] = ("conversion",)
    keep_negatives: float = Field(default=1, ge=0.001, le=1)
    repeat_clicks: bool = True
    max_ids: int = Field(default=200_000, ge=100, le=100_000_000)
    shard_above: int = Field(default=1_000_000, ge=0)
    threads: int = Field(default=1, ge=1, le=1024)
    checkpoint_every: Duration = "1m"
    retriever: RetrieverSettings = RetrieverSettings()
    ranker: RankerSettings = RankerSettings()
    follow: FollowSettings = FollowSettings()

    @model_validator(mode="after")
    def _check_dates(self) -> Self:
        if self.split == "user" and (self.validation_from or self.test_from):
            raise ValueError('validation_from and test_from are for split = "time"')
        if self.validation_from and self.test_from and self.validation_from >= self.test_from:
            raise ValueError("validation_from must be before test_from")
        return self
