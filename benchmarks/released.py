"""The last release's code, for benchmarks that measure against it."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from adloom.schemas.settings import Settings
from adloom.streams.local.broker_jars import cache_root

RELEASE = "c12fbf5"
_PACKAGES = ("schemas", "models", "operators", "streams", "offline", "cli")


def released_path() -> Path:
    """A folder that, first on PYTHONPATH, makes `adloom` the release. It is taken from git once."""
    folder = cache_root() / f"release-{RELEASE}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        command = ["git", "-C", Path(__file__).parents[1], "archive", "--prefix=adloom/", RELEASE, *_PACKAGES]
        with TemporaryDirectory(dir=folder.parent) as scratch:
            subprocess.run([*command, "--output", f"{scratch}/code.tar"], check=True)
            with tarfile.open(f"{scratch}/code.tar") as code:
                code.extractall(f"{scratch}/code", filter="data")
            Path(scratch, "code").rename(folder)
    return folder


def released_environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(released_path())}


def train_with_release(settings: Settings) -> None:
    """Have the release train its default models for an epoch, and release them with the features."""
    # Not above, since torch would make a process large whose children's memory is measured.
    from adloom.offline.training.release import release_with_features

    program = """
from adloom.offline.training import train
from adloom.schemas.settings import load_settings
train(load_settings(".", {"training.retriever.epochs": 1, "training.ranker.epochs": 1}))
"""
    subprocess.run([sys.executable, "-c", program], cwd=settings.root, env=released_environment(), check=True)
    release_with_features(settings, "v1", force=True)
