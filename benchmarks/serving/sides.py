"""The two sides of every comparison, the last release and this code, with one stored model between them."""

import os
import shutil
from pathlib import Path

from adloom.offline.simulator import Simulator, json_lines, make_project
from adloom.schemas.settings import Settings, load_settings
from adloom.storage.clock import now_ms
from adloom.streams.kafka.sender import Sender
from benchmarks.released import released_environment, train_with_release

IMPRESSIONS = 60_000  # of the history, which gives every user features and clicked ads
# A short fit does not change what models of the default size cost to serve.
SHORT_FIT = {"training.retriever": {"epochs": 1}, "training.ranker": {"epochs": 1}}


def environments() -> dict[str, dict[str, str]]:
    return {"released": released_environment(), "current": dict(os.environ)}


def trained_project(folder: Path) -> Path:
    """The simulator's project, with a model that the release trained. One that is there is used again."""
    if not (root := folder / "trained").exists():
        train_with_release(
            settings := make_project(folder / "training", Simulator(end=now_ms()), IMPRESSIONS)
        )
        settings.root.rename(root)
    return root


def copy_of(project: Path, root: Path, overrides: dict[str, object]) -> Settings:
    shutil.copytree(project, root)
    return load_settings(root, {"retrieval.threads": 1, "device": "cpu", **overrides})


def send_catalog(settings: Settings, sim: Simulator) -> None:
    sender, topic = Sender(settings.kafka), settings.kafka.topic_name
    for line in json_lines(sim.campaigns()).to_pylist():
        sender.send(topic("campaigns"), line.encode())
    for start in range(0, sim.ad_count, 100_000):
        for line in json_lines(sim.ads(start, min(start + 100_000, sim.ad_count))).to_pylist():
            sender.send(topic("ads"), line.encode())
    sender.flush()
