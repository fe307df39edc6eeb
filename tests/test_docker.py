"""What can be checked about docker/ without a Docker engine."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from prometheus_client import REGISTRY

import adloom.offline.training.following.metrics
import adloom.streams.intake.metrics
import adloom.streams.worker.metrics  # noqa: F401
from adloom.schemas.settings import load_settings
from adloom.streams.local.broker_jars import KAFKA_VERSION
from tests.needs import require_program, unavailable

ROOT = Path(__file__).parents[1]
DOCKER = ROOT / "docker"


def run(program, *arguments, **variables):
    require_program(program)
    done = subprocess.run(
        [program, *arguments], cwd=DOCKER, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def compose():
    """Docker's client can be installed without its Compose plugin, so each form is tried."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], capture_output=True).returncode
        ):
            return command
    unavailable("Docker Compose is not installed.")


def services_of(compose, tmp_path, *files):
    variables = {
        "PROJECT": str(tmp_path),
        "ADLOOM_HTTP_TOKEN": "t" * 32,
        "ADLOOM_AUCTION_KEY": "k" * 43,
        "DOCKER_HOST": f"unix://{tmp_path}/no-engine",  # the check must not depend on one
    }
    flags = [f"--file={file}" for file in files]
    return json.loads(run(*compose, *flags, "config", "--format", "json", **variables))["services"]


def test_compose_gives_each_shard_two_workers_that_prometheus_finds(compose, tmp_path):
    services = services_of(compose, tmp_path, "compose.yaml", "compose.shards.yaml")
    first, second = services["worker"], services["worker-1"]
    assert [each["command"][-2:] for each in (first, second)] == [["--shard", "0"], ["--shard", "1"]]
    assert second["networks"]["default"]["aliases"] == ["worker"]
    assert first["environment"]["ADLOOM_WORKER_SHARDS"] == "2" and first["deploy"]["replicas"] == 2
    assert {key for key in first | second if first.get(key) != second.get(key)} == {"command", "networks"}


def test_compose_gives_adloom_valid_settings(compose, tmp_path, monkeypatch, caplog):
    services = services_of(compose, tmp_path, "compose.yaml")
    assert services["kafka"]["image"] == f"apache/kafka:{KAFKA_VERSION}"
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {
        "127.0.0.1"
    }

    for name, value in services["worker"]["environment"].items():
        monkeypatch.setenv(name, value)
    settings = load_settings(tmp_path)
    assert not caplog.records  # an unknown variable would be warned of
    assert settings.kafka.brokers in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert f"port: {settings.http.port}" in (DOCKER / "prometheus.yml").read_text()


def test_the_image_is_built_from_every_package():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    assert {f"!{folder}" for folder in packages.values()} <= set(
        (DOCKER / "Dockerfile.dockerignore").read_text().split()
    )


def test_prometheus_takes_its_settings_and_the_alerts_fire():
    run("promtool", "check", "config", "--syntax-only", "prometheus.yml")
    run("promtool", "test", "rules", "alerts_test.yml")


def test_each_metric_that_is_named_exists():
    suffixes = {"counter": ["_total"], "histogram": ["", "_bucket"]}
    known = {
        family.name + suffix for family in REGISTRY.collect() for suffix in suffixes.get(family.type, [""])
    }
    text = (DOCKER / "alerts.yml").read_text() + (ROOT / "docs" / "operations.md").read_text()
    named = set(re.findall(r"\badloom_[a-z_]+", text))
    assert named
    assert named <= known, named - known
