"""pytest fixtures for a project's own tests. pytest loads this in every run, so it imports adloom late."""

import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from adloom.schemas.settings import Settings
    from adloom.streams.client import Client
    from adloom.streams.playback.replay import Replay

START_TIME = "2026-01-01T12:00:00Z"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("adloom_project", "The adloom project's folder, from pytest's root folder.", default=".")


@pytest.fixture
def adloom_settings(request: pytest.FixtureRequest, tmp_path: Path) -> "Settings":
    """The project's settings with an empty temporary data_dir, so that a test cannot touch real data."""
    from adloom.schemas.settings import load_settings

    folder = request.config.rootpath / request.config.getini("adloom_project")
    return load_settings(folder, {"data_dir": str(tmp_path / "adloom-data")})


@pytest.fixture
def adloom_replay(adloom_settings: "Settings") -> "Replay":
    """The pipeline in this process. Its clock starts at 2026-01-01T12:00:00Z and moves only when told."""
    from adloom.streams.playback.replay import Replay

    pipeline = Replay(adloom_settings)
    pipeline.set_time(START_TIME)
    return pipeline


@pytest.fixture(scope="session")
def adloom_brokers() -> Iterator[str]:
    """The address of an Apache Kafka for the whole run: ADLOOM_TEST_BROKERS, or else a local one."""
    if address := os.environ.get("ADLOOM_TEST_BROKERS"):
        yield address
        return
    from adloom.streams.local.broker import temporary_broker

    with temporary_broker(fallback=False) as broker:
        yield broker.address


@pytest.fixture
def adloom_kafka(adloom_settings: "Settings", adloom_brokers: str) -> Iterator["Client"]:
    """A client of `adloom run` on real Kafka, with fresh topics. Its `rank` sees all that was sent before."""
    from adloom.schemas.settings.kafka import KafkaSettings
    from adloom.streams.testing.settling import running_pipeline

    # None of the project's own Kafka settings, which may name its production topics and credentials.
    kafka = KafkaSettings(brokers=adloom_brokers, prefix=f"test-{uuid.uuid4().hex[:12]}.", partitions=2)
    # One shard gives the same results as several.
    worker = adloom_settings.worker.model_copy(update={"shards": 1, "shard": None})
    with running_pipeline(adloom_settings.model_copy(update={"kafka": kafka, "worker": worker})) as client:
        yield client
