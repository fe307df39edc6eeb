"""A page's frame and parts, and the look of its numbers. It has no script and loads nothing."""

from collections.abc import Iterable, Mapping
from html import escape
from importlib.resources import files

from adloom.schemas.times import format_time

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}: {kind}</title>
<style>{style}</style>
<header><h1>{name}</h1><p>{kind}, {start} to {end} UTC</p></header>
<main>{parts}</main>
</html>
"""


def page(name: str, kind: str, start: int, end: int, parts: Iterable[str]) -> str:
    style = files("adloom.offline.analysis.report").joinpath("style.css").read_text()
    return _PAGE.format(
        name=escape(name),
        kind=kind,
        style=style,
        start=minute(start),
        end=minute(end),
        parts="\n".join(parts),
    )


def section(title: str, note: str, body: str = "", style: str = "") -> str:
    return f'<section class="{style}"><h2>{escape(title)}</h2><p>{escape(note)}</p>{body}</section>'


def tiles(values: Mapping[str, str]) -> str:
    cells = "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in values.items())
    return f'<dl class="wide">{cells}</dl>'


def minute(ms: int) -> str:
    return format_time(ms)[:16].replace("T", " ")


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.{2 if 0 < share < 0.1 else 1}%}"


def amount(micros: float | None) -> str:
    """In units of the currency."""
    return "-" if micros is None else f"{micros / 1e6:,.{4 if 0 < micros < 10_000 else 2}f}"


def times(factor: float | None) -> str:
    return "-" if factor is None else f"{factor:,.2f}x"


def short(number: float) -> str:
    size, suffix = next((each for each in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if number >= each[0]), (1, ""))
    return f"{number / size:g}{suffix}"
