"""`adloom run`."""

from contextlib import suppress
from typing import Annotated, Literal

import typer

from adloom.cli.common import project
from adloom.schemas.errors import UsageError

app = typer.Typer()


@app.command()
def run(
    role: Annotated[Literal["all", "intake", "worker"], typer.Option(help="What this process does.")] = "all",
    host: Annotated[str | None, typer.Option(help="The address that HTTP listens on.")] = None,
    port: Annotated[int | None, typer.Option(help="The HTTP port; 0 takes any free one.")] = None,
    skip_lost_input: Annotated[
        bool, typer.Option("--skip-lost-input", help="Go on past input that expired or was lost unread.")
    ] = False,
    shard: Annotated[
        int | None, typer.Option(help="With worker.shards: whose users this worker holds, from 0.")
    ] = None,
) -> None:
    """Run the pipeline until SIGTERM or Ctrl-C. The first run releases the project's features."""
    with suppress(KeyboardInterrupt):  # a stop during start-up is no failure
        from adloom.offline.features.lifecycle import release_first_features
        from adloom.streams.service import serve

        flags = {"http.host": host, "http.port": port}
        settings = project(flags | {"intake.skip_lost_input": skip_lost_input or None})
        if shard is not None:
            if shard not in range(count := settings.worker.shards):
                raise UsageError(
                    f"--shard: there is no shard {shard}, as worker.shards is {count} and they count from 0."
                )
            worker = settings.worker.model_copy(update={"shard": shard})
            settings = settings.model_copy(update={"worker": worker})
        if role != "intake":
            release_first_features(settings)
        serve(settings, role)
