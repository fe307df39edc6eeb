"""`broker`, `produce`, `consume` and `status`."""

import logging
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from adloom.cli.common import Json, emit, print_table, progress, project
from adloom.schemas.errors import AdloomError

app = typer.Typer()
log = logging.getLogger(__name__)


@app.command()
def broker(
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65_535, help="0 picks a free one. [default: that of kafka.brokers, or 9092]"),
    ] = None,
    directory: Annotated[
        Path | None, typer.Option("--dir", help="Where it keeps its data. [default: .kafka in the project]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run Apache Kafka on loopback until Ctrl-C, and print its address once it is ready."""
    from adloom.streams.local.broker import LocalBroker, loopback_port

    settings = project()
    port = loopback_port(settings.kafka.brokers) if port is None else port
    with suppress(KeyboardInterrupt), LocalBroker(directory or settings.path(".kafka"), port) as running:
        emit({"address": running.address}) if as_json else print(running.address)
        sys.stdout.flush()
        log.info("Apache Kafka is ready, with its data in %s. Stop it with Ctrl-C.", running.directory)
        running.wait()


@app.command()
def produce(
    topic: Annotated[str, typer.Argument(help="ads, campaigns, events or requests.")],
    files: Annotated[list[str], typer.Argument(help="JSON Lines, CSV or Parquet; - is stdin.")],
    mapping: Annotated[Path | None, typer.Option(help="A TOML file that maps columns to fields.")] = None,
    as_json: Json = False,
) -> None:
    """Send each row of the files to a topic."""
    from adloom.offline.importing.files import read_encoded
    from adloom.streams import console
    from adloom.streams.startup import warn_of_foreign_topics

    settings = project()
    kind = console.find_topic(settings.kafka, topic, console.INPUT_TOPICS)
    batches = read_encoded(files, kind, settings.attributes, mapping)
    warn_of_foreign_topics(settings)
    with progress(f"Sending {kind}") as update:
        sent = console.produce(settings.kafka, kind, batches, update)
    name = settings.kafka.topic_name(kind)
    emit({"topic": name, "sent": sent}) if as_json else print(f"Sent {sent:,} to {name}.")


@app.command()
def consume(
    topic: Annotated[str, typer.Argument(help="Such as results, retrievals or dead-letters.")],
    from_beginning: Annotated[
        bool, typer.Option("--from-beginning", help="Start at the oldest message, not at the next.")
    ] = False,
    limit: Annotated[int | None, typer.Option("--max", min=0, help="Stop after this many.")] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Stop after this many seconds with no message.")
    ] = None,
) -> None:
    """Print a topic's messages as JSON Lines."""
    from adloom.streams import console

    kafka = project().kafka
    topic = console.find_topic(kafka, topic, console.PUBLIC_TOPICS)
    with suppress(KeyboardInterrupt):
        for line in islice(console.consume(kafka, topic, from_beginning, timeout), limit):
            sys.stdout.buffer.write(line + b"\n")
            sys.stdout.buffer.flush()


@app.command()
def status(as_json: Json = False) -> None:
    """Check the connection, topics, permissions, data_dir and lag, and say what to mend."""
    from adloom.streams.status import check_status

    report = check_status(project())
    if as_json:
        emit(report)
    else:
        print_table(["check", "state", "detail"], [(c.name, c.state, c.detail) for c in report.checks])
        if report.lag:
            print()
            rows = [(lag.group, lag.members, lag.topic, f"{lag.lag:,}") for lag in report.lag]
            print_table(["group", "members", "topic", "lag"], rows)
    if not report.ok:
        failed = next(check for check in report.checks if check.state == "failed")
        raise AdloomError(failed.detail)
