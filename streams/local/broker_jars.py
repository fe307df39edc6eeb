"""Java and Apache Kafka's own jars, fetched once with Maven."""

import logging
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from adloom.schemas.errors import AdloomError
from adloom.streams.local.processes import Child

log = logging.getLogger(__name__)

# 4.4.0 drops the markers of transactions whose partition has no leader (KAFKA-20734), and a restart of the
# only node leaves them all without one.
KAFKA_VERSION = "4.1.2"
_OLDEST_JAVA = 17
_INSTALL = "`apt install default-jre-headless maven` or `brew install openjdk maven`"

# Kafka logs nothing without an SLF4J binding.
_POM = f"""<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>adloom</groupId><artifactId>broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""


class KafkaUnavailable(AdloomError):
    """The error where this machine lacks what it takes to run Apache Kafka."""


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    found = [shutil.which("java", path=Path(home, "bin")) if home else None, shutil.which("java")]
    for java in filter(None, found):
        banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
        version = re.search(r'version "(\d+)', banner)
        if version and int(version[1]) >= _OLDEST_JAVA:
            return java
    raise KafkaUnavailable(
        f"The local broker needs Java {_OLDEST_JAVA} or newer: install it with {_INSTALL}."
    )


def cache_root() -> Path:
    """The user's folder for what is slow to fetch or build."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "adloom")
    return Path(os.environ.get("ADLOOM_CACHE_DIR") or default)


def find_jars() -> Path:
    """The folder of Kafka's jars in the user's cache, which is either complete or absent."""
    cache = cache_root()
    jars = cache / f"kafka-{KAFKA_VERSION}"
    if not jars.is_dir():
        try:
            _fetch(jars)
        except OSError as error:
            if not jars.is_dir():  # another process may have finished first
                raise KafkaUnavailable(
                    f"Cannot store Kafka's jars in {cache} ({error.strerror}): "
                    "point ADLOOM_CACHE_DIR at a writable folder."
                ) from error
    return jars


def _fetch(jars: Path) -> None:
    maven = shutil.which("mvn")
    if maven is None:
        raise KafkaUnavailable(
            f"The local broker needs Maven to fetch Kafka once: install it with {_INSTALL}."
        )
    log.info("Fetching Apache Kafka %s with Maven into %s", KAFKA_VERSION, jars)
    jars.parent.mkdir(parents=True, exist_ok=True)
    output = jars.with_name("maven.log")
    with tempfile.TemporaryDirectory(dir=jars.parent) as folder, output.open("w") as sink:
        Path(folder, "pom.xml").write_text(_POM)
        command = [maven, "--batch-mode", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
        with Child(command, cwd=folder, stdout=sink, stderr=sink) as child:
            if child.process.wait() != 0:
                raise KafkaUnavailable(
                    f"Maven could not fetch Kafka {KAFKA_VERSION}: read {output} and check the network."
                )
        Path(folder, "jars").rename(jars)
