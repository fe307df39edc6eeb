"""`[training]`: the rows, the models' shapes and how they are fitted."""

from typing import Literal

from pydantic import Field

from adloom.schemas.settings.section import Duration, Section

_CONVERSION = ("conversion",)


class FitSettings(Section):
    """The settings of fitting that both models have."""

    epochs: int = Field(default=8, ge=1)  # at most: fitting stops when validation no longer improves
    batch_size: int = Field(default=512, ge=16)
    learning_rate: float = Field(default=0.003, gt=0)
    weight_decay: float = Field(default=0.1, ge=0)
    id_prior: float = Field(default=100, ge=0)


class RetrieverSettings(FitSettings):
    """`[training.retriever]`"""

    epochs: int = Field(default=10, ge=1)
    learning_rate: float = Field(default=0.005, gt=0)
    dim: int = Field(default=64, ge=8, le=256, multiple_of=8)
    experts: int = Field(default=4, ge=1, le=8)
    history: int = Field(default=16, ge=1, le=64)
    temperature: float = Field(default=0.1, gt=0)
    negatives: int = Field(default=256, ge=8)
    dropout: float = Field(default=0.3, ge=0, lt=1)
    id_dropout: float = Field(default=0.1, ge=0, lt=1)
    gate_dropout: float = Field(default=0.1, ge=0, lt=1)
    balance: float = Field(default=0.001, ge=0)


class RankerSettings(FitSettings):
    """`[training.ranker]`"""

    weight_decay: float = Field(default=0.03, ge=0)
    dim: int = Field(default=16, ge=4, le=256)
    layers: int = Field(default=2, ge=1, le=16)
    tokens: int = Field(default=12, ge=2, le=256)
    rank: int = Field(default=8, ge=1, le=256)
    hidden: int = Field(default=128, ge=8, le=16384)
    request_hidden: int = Field(default=256, ge=8, le=16384)
    history: int = Field(default=16, ge=1, le=64)
    bias: bool = False
    prune: float = Field(default=0, ge=0, le=0.95)


class TrainingSettings(Section):
    """`[training]`"""

    seed: int = Field(default=0, ge=0, lt=2**31)
    split: Literal["time", "user"] = "time"
    validation_share: float = Field(default=0.1, gt=0, le=0.4)
    test_share: float = Field(default=0.2, gt=0, le=0.4)
    lookback: Duration | None = None
    delay: Duration = "0s"
    click_window: Duration = "30m"
    conversion_window: Duration = "1d"
    # A dump has it only where it is changed, since a stored checkpoint knows its settings by their dump.
    conversion_types: tuple[str, ...] = Field(
        default=_CONVERSION, exclude_if=lambda types: types == _CONVERSION
    )
    keep_negatives: float = Field(default=1, ge=0.001, le=1)
    repeat_clicks: bool = True
    max_ids: int = Field(default=200_000, ge=100, le=100_000_000)
    shard_above: int = Field(default=1_000_000, ge=0)
    threads: int = Field(default=1, ge=1, le=1024)
    checkpoint_every: Duration = "1m"
    retriever: RetrieverSettings = RetrieverSettings()
    ranker: RankerSettings = RankerSettings()
