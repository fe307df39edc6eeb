"""`record` and `replay`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from adloom.cli.common import Json, emit, print_lines, print_table, progress, project, time_option
from adloom.schemas.errors import UsageError, quoted, suggestion
from adloom.schemas.messages import DeadLetter

if TYPE_CHECKING:
    from adloom.offline.analysis.compare import Comparison

app = typer.Typer()
log = logging.getLogger(__name__)


@app.command()
def record(
    file: Annotated[Path, typer.Argument(help="The recording to write; .gz is compressed.")],
    topic: Annotated[list[str] | None, typer.Option(help="Only these. [default: all four inputs]")] = None,
    since: Annotated[str | None, typer.Option(help="A time, or a duration ago such as 1h.")] = None,
    until: Annotated[str | None, typer.Option(help="The same; exclusive.")] = None,
    from_offset: Annotated[int, typer.Option(min=0, help="In each partition.")] = 0,
    to_offset: Annotated[int | None, typer.Option(min=0, help="In each partition; exclusive.")] = None,
    as_json: Json = False,
) -> None:
    """Write what the input topics hold to a recording, in order of arrival."""
    from adloom.streams.playback import recorder
    from adloom.streams.playback.recording import INPUT_TOPICS

    for name in topic or ():
        if name not in INPUT_TOPICS:
            hint = suggestion(name, INPUT_TOPICS) or f"; use {', '.join(INPUT_TOPICS)}."
            raise UsageError(f"--topic {quoted(name)} is not an input topic{hint}")
    if not file.parent.is_dir() or file.is_dir():
        raise UsageError(f"cannot write {file}; name a file in a folder that exists.")
    start, end = time_option("--since", since), time_option("--until", until)
    span = recorder.Span(since=start, until=end, from_offset=from_offset, to_offset=to_offset)
    with progress("Recording") as update:
        counts = recorder.record(project(), file, topic or INPUT_TOPICS, span, update)
    emit({"file": str(file), "messages": counts}) if as_json else print(
        f"Recorded {_listed(counts)} in {file}."
    )


@app.command()
def replay(
    file: Annotated[str, typer.Argument(help="A recording; - is stdin.")],
    features: Annotated[Path | None, typer.Option(help="Another features file or folder.")] = None,
    model: Annotated[str | None, typer.Option(help="Another model's version, or baseline.")] = None,
    from_history: Annotated[
        bool, typer.Option("--from-history", help="Start from what was archived before the recording.")
    ] = False,
    dead_letters: Annotated[Path | None, typer.Option(help="Write refused messages here.")] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Show how the results differ from those of what is released.")
    ] = False,
    to_kafka: Annotated[
        bool, typer.Option("--to-kafka", help="Send it to the project's topics, with times shifted to now.")
    ] = False,
    speed: Annotated[float | None, typer.Option(help="For --to-kafka; inf never waits. [default: 1]")] = None,
    as_json: Json = False,
) -> None:
    """Run a recording through the operators, with no broker, and print one result for each request."""
    if to_kafka:
        if features or model or from_history or dead_letters or compare:
            raise UsageError("--to-kafka leaves answering to the running workers; give it only --speed.")
        return _send(file, 1 if speed is None else speed, as_json)
    if speed is not None:
        raise UsageError("--speed is for --to-kafka; a replay with no broker never waits.")
    if file != "-" and not Path(file).exists():
        raise UsageError(f"{file} does not exist; make a recording with `adloom record`.")
    if dead_letters and dead_letters.resolve() == Path(file).resolve():
        raise UsageError("--dead-letters names the recording itself; choose another file.")
    from adloom.offline.analysis.compare import compare as compare_versions
    from adloom.streams.playback.recording import read_recording
    from adloom.streams.playback.replay import Replay

    settings = project()
    with _refusals(dead_letters) as refuse:
        if compare:
            with progress("Comparing requests") as update:
                found = compare_versions(file, settings, features, model, from_history, refuse, update)
            emit(found) if as_json else _show(found)
        else:
            player = Replay(settings, features=features, model=model, from_history=from_history)
            results = player.play(read_recording(file), refuse)
            print_lines(map(msgspec.json.encode, results), as_json, "Replaying requests")


@contextmanager
def _refusals(file: Path | None) -> Iterator[Callable[[DeadLetter], None]]:
    count = 0
    first: DeadLetter | None = None
    with ExitStack() as stack:
        output = stack.enter_context(file.open("wb")) if file else None

        def refuse(letter: DeadLetter) -> None:
            nonlocal count, first
            count, first = count + 1, first or letter
            if output:
                output.write(msgspec.json.encode(letter) + b"\n")

        yield refuse
    if first:
        where = f"see {file}" if file else "--dead-letters FILE keeps them"
        log.warning(
            "%s refused (%s). The first, on line %d: %s", f"{count:,}", where, first.offset, first.reason
        )


def _send(file: str, speed: float, as_json: bool) -> None:
    from adloom.streams.playback.recorder import send_recording

    if not Path(file).is_file():
        raise UsageError(f"{file} is not a file; --to-kafka reads a recording twice, so save it first.")
    with progress("Sending") as update:
        counts = send_recording(project(), Path(file), speed, update)
    emit({"messages": counts}) if as_json else print(f"Sent {_listed(counts)}.")


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {topic}" for topic, count in counts.items())


def _show(found: "Comparison") -> None:
    if not found.requests:
        print("The recording has no requests, so there is nothing to compare.")
        return
    print(f"{found.requests:,} requests, by model {found.model_before} before and {found.model_after} after.")
    for what, count in (("winner", found.changed_winners), ("ranking", found.changed_rankings)):
        print(f"The {what} changed in {count:,} ({count / found.requests:.1%}).")
    if found.overlap is not None:
        print(f"Both showed {found.overlap:.1%} of a result's ads, on average.")
    examples = [(each.request_id, each.before, each.after) for each in found.examples]
    shifts = [
        (name, *(f"{x:+.4g}" for x in msgspec.structs.astuple(s))) for name, s in found.score_shifts.items()
    ]
    moved = [
        (f.name, f"{f.moved:,} of {f.compared:,}", f.mean_absolute_shift and f"{f.mean_absolute_shift:.4g}")
        for f in found.features_moved
    ]
    moved += [(name, "added", None) for name in found.features_added]
    moved += [(name, "removed", None) for name in found.features_removed]
    for columns, rows in (
        (["request", "winner before", "winner after"], examples),
        (["after minus before", "mean", "mean absolute", "5%", "median", "95%"], shifts),
        (["feature", "values moved", "mean distance"], moved),
    ):
        if rows:
            print()
            print_table(columns, rows)
    print("\nThis is no forecast: users reacted only to the ads that were really shown.")
