import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from adloom.schemas.attributes import Attributes
from tests.needs import unavailable

pytest_plugins = ["tests.kafka_fixtures"]

# Tests run beside brokers and workers, where torch's threads would spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def test_data():
    """The folder of real public logs."""
    folder = os.environ.get("TEST_DATA_DIR")
    if not folder or not Path(folder).is_dir():
        unavailable("TEST_DATA_DIR does not name the public data sets.")
    return Path(folder)


@pytest.fixture(scope="session")
def attributes():
    return Attributes(
        ad={"category": "string", "tags": "string[]"},
        context={"country": "string", "age": "int", "segments": "string[]"},
    )
