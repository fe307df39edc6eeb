"""One self-contained HTML page about the archive."""

from pathlib import Path

from adloom.offline.analysis.report.figures import (
    AdvertiserFigures,
    Figures,
    read_advertiser_figures,
    read_figures,
)
from adloom.offline.analysis.report.money_page import render_advertiser
from adloom.offline.analysis.report.page import render
from adloom.offline.analysis.sql import connect
from adloom.offline.duck import query_errors
from adloom.schemas.errors import UsageError
from adloom.schemas.settings import Settings


def write_report(
    settings: Settings,
    file: Path,
    since: str | None = None,
    until: str | None = None,
    live: bool = False,
    advertiser: str | None = None,
) -> Figures | AdvertiserFigures:
    """Write the page and return its figures. `since` is a time, or a duration before the period's end."""
    if file.is_dir() or not file.parent.is_dir():
        raise UsageError(f"{file} is not a file in a folder that exists; give another with --output.")
    figures: Figures | AdvertiserFigures
    with connect(settings, live) as connection, query_errors():
        if advertiser is None:
            figures = read_figures(connection, settings, since, until)
            text = render(figures, settings.root.absolute().name)
        else:
            figures = read_advertiser_figures(connection, advertiser, since, until)
            text = render_advertiser(figures)
    file.write_text(text, encoding="utf-8")
    return figures
