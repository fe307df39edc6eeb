"""The entry point: global flags, the commands, and how errors reach the user."""

import logging
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from adloom.cli import (
    analysis,
    archive,
    common,
    demo,
    experiments,
    explain,
    features,
    forget,
    imports,
    kafka,
    models,
    project,
    replay,
    run,
    train,
)
from adloom.cli.signals import unwind_on_signals
from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.text import printable

app = typer.Typer(
    help="Real-time ad retrieval and ranking on Kafka.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _commands in (project, demo, run, kafka, imports, train, replay, analysis, explain, forget):
    app.add_typer(_commands.app)
app.add_typer(archive.app, name="archive")
app.add_typer(experiments.app, name="experiments")
app.add_typer(features.app, name="features")
app.add_typer(models.app, name="models")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"adloom {version('adloom')}")
        raise typer.Exit


@app.callback()
def configure(
    folder: Annotated[Path, typer.Option("-C", metavar="DIR", help="The project's folder.")] = Path(),
    brokers: Annotated[str | None, typer.Option(help="Kafka's address, over the setting.")] = None,
    data_dir: Annotated[str | None, typer.Option(help="The data folder, over the setting.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log more, with tracebacks.")] = False,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    common.options.folder = folder
    common.options.overrides = {"kafka.brokers": brokers, "data_dir": data_dir}
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    logging.getLogger("adloom").setLevel(logging.DEBUG if verbose else logging.INFO)


# Users also write these after the command's name.
_GLOBAL_FLAGS = ("-C", "--brokers", "--data-dir")


def _global_flags_first(arguments: list[str]) -> list[str]:
    first: list[str] = []
    rest: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            rest += [argument, *remaining]
        elif argument in _GLOBAL_FLAGS and (value := next(remaining, None)) is not None:
            first += [argument, value]
        elif argument in ("-v", "--verbose") or argument.startswith(("--brokers=", "--data-dir=")):
            first.append(argument)
        else:
            rest.append(argument)
    return first + rest


def main() -> None:
    unwind_on_signals()
    try:
        app(_global_flags_first(sys.argv[1:]), prog_name="adloom")
    except BrokenPipeError:
        # The reader has all it wants, as with `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except RuntimeError as error:
        # When DuckDB is the first to see a signal, it raises this in place of the handler's exception.
        if str(error) != "Query interrupted":
            raise
        sys.exit(130)
    except (AdloomError, OSError) as error:
        logging.getLogger(__name__).debug("The error came from:", exc_info=True)
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
