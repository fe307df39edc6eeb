"""What the commands share: the project, options, output and progress."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import msgspec
import typer

from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.text import printable
from adloom.schemas.times import parse_duration, parse_time
from adloom.storage.clock import now_ms

if TYPE_CHECKING:
    from adloom.schemas.settings import Settings

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Live = Annotated[bool, typer.Option("--live", help="Add what is in Kafka and not yet archived.")]

_LINE_EVERY_S = 30


@dataclass
class GlobalOptions:
    """The flags before the command's name."""

    folder: Path = Path()
    overrides: dict[str, Any] = field(default_factory=dict)


options = GlobalOptions()


def project(overrides: dict[str, Any] | None = None) -> "Settings":
    """The project's settings. `overrides` are a command's flags by dotted name; None means not given."""
    from adloom.schemas.settings import load_settings

    given = {name: value for name, value in (overrides or {}).items() if value is not None}
    return load_settings(options.folder, options.overrides | given)


def emit(value: Any) -> None:
    """Print one line of strict JSON: NaN and the infinities are null."""
    sys.stdout.write(msgspec.json.encode(value, enc_hook=_plain).decode() + "\n")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def figure(value: float | None, form: str = ".4f") -> str:
    """A number as a table's cell, which is empty where there is none."""
    return "" if value is None else format(value, form)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], file: TextIO | None = None) -> None:
    """Print a table for people. Cells are plain text, never markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in row))
    file = file or sys.stdout
    Console(file=file, width=None if file.isatty() else 200).print(table)


@contextmanager
def progress(description: str, also_piped: bool = False) -> Iterator[Callable[..., None]]:
    """Show progress on a terminal. Yields `update(completed, total=None, description=None)`."""
    if not sys.stderr.isatty():
        yield _line_by_line() if also_piped else lambda *_, **__: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(description, total=None)

        def update(completed: float, total: float | None = None, description: str | None = None) -> None:
            bar.update(task, completed=completed, total=total, description=description)

        yield update


def print_lines(lines: Iterable[bytes], as_list: bool, description: str) -> None:
    """Stream JSON values, one a line or as one list. Progress shows only where it would not mix with them."""
    output, count = sys.stdout.buffer, 0
    with ExitStack() as stack:
        update = None if sys.stdout.isatty() else stack.enter_context(progress(description))
        for count, line in enumerate(lines, start=1):
            output.write((b"[" if count == 1 else b",\n") + line if as_list else line + b"\n")
            if update and count % 64 == 0:
                update(count)
    if as_list:
        output.write(b"]\n" if count else b"[]\n")
    output.flush()


def duration_option(flag: str, text: str) -> int:
    try:
        return parse_duration(text)
    except AdloomError as error:
        raise UsageError(f"{flag}: {error}") from None


def time_option(flag: str, text: str | None) -> int | None:
    """A time, or a duration before now."""
    if text is None:
        return None
    with suppress(AdloomError):
        return now_ms() - parse_duration(text)
    try:
        return parse_time(text)
    except AdloomError as error:
        raise UsageError(f"{flag}: {error}") from None


def _line_by_line() -> Callable[..., None]:
    """Progress for a log: a line for each description, and one now and then while that stays the same."""
    last, due = "", 0.0

    def update(completed: float, total: float | None = None, description: str | None = None) -> None:
        nonlocal last, due
        if (description or last) != last or time.monotonic() >= due:
            last, due = description or last, time.monotonic() + _LINE_EVERY_S
            print(
                f"{last} ({completed:,} of {total:,})" if completed and total else last,
                file=sys.stderr,
                flush=True,
            )

    return update
