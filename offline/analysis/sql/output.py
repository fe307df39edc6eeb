"""Running a user's query, and writing its rows as a table, JSON, CSV or Parquet."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, cast, get_args

import duckdb

from adloom.offline.duck import query_errors, sql_name, sql_text
from adloom.schemas.errors import AdloomError, Terminated, UsageError
from adloom.schemas.text import CONTROLS, printable

Format = Literal["table", "json", "jsonl", "csv", "parquet"]

TABLE_ROWS = 100
_BATCH_ROWS = 8192
_FORMULA = r"^(\s*[=+@-]|\t)"
_PLAIN_NUMBER = r"-?\d+(\.\d+)?"
_JSON_CONTROLS = re.compile("[\x7f-\x9f]")  # those that JSON need not escape
_NOT_FINITE = re.compile(r'("(?:[^"\\]|\\.)*")|-?Infinity|-?NaN')


def format_of(file: Path) -> Format:
    if (suffix := file.suffix.lower().lstrip(".")) not in get_args(Format)[1:]:
        raise UsageError(
            f"{file} does not end in .csv, .json, .jsonl or .parquet; rename it, or give --format."
        )
    return cast(Format, suffix)


def run_query(
    connection: duckdb.DuckDBPyConnection,
    query: str,
    format_: Format,
    file: Path | None = None,
    raw: bool = False,
) -> None:
    """Write the rows of the last statement to `file`, whole or not at all, or else to stdout.

    Unless it is `raw`, CSV has no text that a spreadsheet would compute or a terminal obey.
    """
    with query_errors():
        rows = connection.sql(query)
        if rows is not None and (format_ == "table" or (format_ == "csv" and not raw)):
            rows = _inert(rows, format_ == "csv")
        if rows is None:
            if file is None and format_ == "json":
                print("[]")
        elif file is not None:
            with tempfile.TemporaryDirectory(dir=file.parent, prefix=".adloom-") as scratch:
                _save(rows, format_, Path(scratch, "rows")).replace(file)
        elif format_ in ("csv", "parquet"):
            with (
                tempfile.TemporaryDirectory() as scratch,
                _save(rows, format_, Path(scratch, "rows")).open("rb") as saved,
            ):
                shutil.copyfileobj(saved, sys.stdout.buffer)
        else:
            sys.stdout.writelines(_text(rows, format_))


def prompt(connection: duckdb.DuckDBPyConnection, format_: Format, raw: bool = False) -> None:
    """Read statements until end of input. A mistake is shown, and the prompt goes on."""
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() history and editing)
    views = connection.sql("SELECT view_name FROM duckdb_views() WHERE schema_name = 'main' AND NOT internal")
    print(f"Views: {', '.join(sorted(name for (name,) in views.fetchall()))}.", file=sys.stderr)
    print("End a statement with ; and leave with Ctrl-D.", file=sys.stderr)
    statement = ""
    while True:
        try:
            statement += input("   ...> " if statement else "adloom> ") + "\n"
            if statement.strip(" ;\n").lower() in ("exit", "quit", ".exit", ".quit", "\\q"):
                return
            if statement.strip() and not statement.rstrip().endswith(";"):
                continue
            if statement.strip():
                run_query(connection, statement, format_, raw=raw)
        except EOFError:
            return
        except Terminated:
            raise
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except AdloomError as error:
            print(printable(f"error: {error}"), file=sys.stderr)
        statement = ""


def _save(rows: duckdb.DuckDBPyRelation, format_: Format, file: Path) -> Path:
    if format_ == "csv":
        rows.write_csv(str(file), header=True)
    elif format_ == "parquet":
        _with_exact_money(rows).write_parquet(str(file), compression="zstd")
    else:
        with file.open("w", encoding="utf-8") as text:
            text.writelines(_text(rows, format_))
    return file


def _inert(rows: duckdb.DuckDBPyRelation, for_spreadsheet: bool) -> duckdb.DuckDBPyRelation:
    """The rows with U+FFFD for each control character, and an apostrophe before what looks like a formula."""
    columns = []
    for place, (name, type_) in enumerate(zip(rows.columns, map(str, rows.types), strict=True), 1):
        cell, name = f"#{place}", printable(name)
        # A table shows each column's type, and escapes the controls of ASCII by itself.
        if type_ == "VARCHAR" or (for_spreadsheet and re.search("VARCHAR|JSON|ENUM|STRUCT|VARIANT", type_)):
            cell = f"replace({cell}::VARCHAR, chr(13) || chr(10), chr(10))"
            cell = f"regexp_replace({cell}, {sql_text(CONTROLS)}, chr(65533), 'g')"
            if for_spreadsheet:
                is_number = f"regexp_full_match({cell}, '{_PLAIN_NUMBER}')"
                is_formula = f"regexp_matches({cell}, '{_FORMULA}') AND NOT {is_number}"
                cell = f"if({is_formula}, '''' || {cell}, {cell})"
        lead = "'" if for_spreadsheet and re.match(_FORMULA, name) else ""
        columns.append(f"{cell} AS {sql_name(lead + name)}")
    return rows.project(", ".join(columns))


def _with_exact_money(rows: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    """DuckDB would write a HUGEINT to Parquet as a float."""
    wide = [name for name, type_ in zip(rows.columns, rows.types, strict=True) if type_ == "HUGEINT"]
    casts = [f"{name}::BIGINT AS {name}" for name in ("charged_micros", "billed_micros") if name in wide]
    return rows.project(f"* REPLACE ({', '.join(casts)})") if casts else rows


def _text(rows: duckdb.DuckDBPyRelation, format_: Format) -> Iterator[str]:
    if format_ == "table":
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000
        rows.show(max_width=width, max_rows=TABLE_ROWS)
    elif format_ == "jsonl":
        yield from (f"{row}\n" for row in _json_rows(rows))
    else:
        # Nothing is written until the query has given a row, so that a failure leaves no half document.
        lead = "["
        for row in _json_rows(rows):
            yield lead + row
            lead = ",\n"
        yield "[]\n" if lead == "[" else "]\n"


def _json_rows(rows: duckdb.DuckDBPyRelation) -> Iterator[str]:
    encoded = rows.set_alias("adloom_row").project("to_json(adloom_row)")
    for batch in encoded.to_arrow_reader(_BATCH_ROWS):
        for row in batch.column(0).to_pylist():
            row = _JSON_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", row)
            # DuckDB writes NaN and Infinity, which are not JSON.
            yield (
                _NOT_FINITE.sub(lambda match: match[1] or "null", row)
                if "NaN" in row or "Infinity" in row
                else row
            )
