import pytest

from adloom.streams.client import Client
from adloom.streams.local.pipeline import Pipeline
from tests.streams.worker.project import eventually, served


@pytest.fixture(scope="module")
def pipeline(settings):
    """A pipeline on the module's `settings`, which serves the one ad "a"."""
    with Pipeline(settings) as pipeline:
        with Client(settings) as client:
            client.send_ads({"ad_id": "a"})
        eventually(lambda: served(pipeline), ["a"])
        yield pipeline
