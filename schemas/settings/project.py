"""All of a project's settings."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from adloom.schemas.attributes import Attributes
from adloom.schemas.settings.auction import AuctionSettings, ExplorationSettings
from adloom.schemas.settings.features import FeatureSettings
from adloom.schemas.settings.intake import IntakeSettings
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.schemas.settings.retrieval import RetrievalSettings
from adloom.schemas.settings.search import SearchSettings
from adloom.schemas.settings.section import Section
from adloom.schemas.settings.training import TrainingSettings
from adloom.schemas.settings.worker import HttpSettings, WorkerSettings


class Settings(Section):
    """adloom.toml. Relative paths start at `root`, the project's folder."""

    root: Path = Path()
    data_dir: str = Field(default="data", min_length=1)
    features: str = Field(default="features.py", min_length=1)
    rank_on: tuple[str, ...] = ()
    device: Literal["auto", "cpu", "cuda"] = "auto"

    attributes: Attributes = Attributes()
    kafka: KafkaSettings = KafkaSettings()
    intake: IntakeSettings = IntakeSettings()
    feature_store: FeatureSettings = FeatureSettings()
    retrieval: RetrievalSettings = RetrievalSettings()
    search: SearchSettings = SearchSettings()
    training: TrainingSettings = TrainingSettings()
    auction: AuctionSettings = AuctionSettings()
    exploration: ExplorationSettings = ExplorationSettings()
    worker: WorkerSettings = WorkerSettings()
    http: HttpSettings = HttpSettings()

    @property
    def data_location(self) -> str:
        """`data_dir` as an absolute path, or as it stands when it is an address such as s3://."""
        return self.data_dir if "://" in self.data_dir else str(self.path(self.data_dir))

    @property
    def features_path(self) -> Path:
        return self.path(self.features)

    def path(self, name: str) -> Path:
        """A path that a setting names."""
        return (self.root / Path(name).expanduser()).absolute()
