"""An import's report."""

import re
from collections.abc import Iterator

from msgspec import Struct

from adloom.schemas.text import printable
from adloom.schemas.times import format_time

_SHOWN_LINES = 50


class ImportReport(Struct):
    """An import's counts. Rows read = imported + repeated + refused; `types` also counts labels' events.

    `all_types`, `click_rate`, `clicks_without_impression` and `anonymous_impressions` cover all imports.
    """

    kind: str
    files: list[str] = []
    rows_read: int = 0
    rows_imported: int = 0
    rows_repeated: int = 0
    rows_refused: int = 0
    first_refusals: list[str] = []
    refused_file: str | None = None
    ignored_columns: list[str] = []
    empty_attributes: list[str] = []
    segment: int | None = None
    superseded: list[int] = []
    start: int | None = None
    end: int | None = None
    types: dict[str, int] = {}
    click_rate: float | None = None
    unknown_ads: int = 0
    events_with_unknown_ad: int = 0
    clicks_without_impression: int = 0
    clashing_repeats: int = 0
    anonymous_impressions: int = 0
    all_types: dict[str, int] = {}
    unlabelled_types: list[str] = []
    skipped_lines: list[str] = []

    def lines(self) -> Iterator[str]:
        """The report for people."""
        return map(printable, self._lines())

    def _lines(self) -> Iterator[str]:
        yield (
            f"Read {self.rows_read:,} rows: {self.rows_imported:,} imported, "
            f"{self.rows_repeated:,} repeated, {self.rows_refused:,} refused."
        )
        yield from (f"  {refusal}" for refusal in self.first_refusals)
        if self.refused_file:
            yield f"Every refused row is in {self.refused_file}, with its reason."
        if self.clashing_repeats:
            yield (
                f"Of the repeated rows, {self.clashing_repeats:,} have another user's or ad's event id. "
                'To keep them, map several columns, as in event_id = ["event_id", "ad_id"].'
            )
        if self.skipped_lines:
            yield f"Skipped {len(self.skipped_lines):,} lines that are no rows:"
            yield from (f"  {line}" for line in self.skipped_lines[:_SHOWN_LINES])
            if len(self.skipped_lines) > _SHOWN_LINES:
                yield "  --json lists the rest."
            if any(re.search("(?i)time.?zone", line) for line in self.skipped_lines):
                yield "A skipped line names a time zone. Times are in `zone` under [time], by default UTC."
        if self.superseded:
            yield "These rows replace those of an earlier import."
        if self.ignored_columns:
            yield f"Columns not used: {', '.join(self.ignored_columns)}."
        if self.empty_attributes:
            names = ", ".join(self.empty_attributes)
            yield f"No row has a value for: {names}; check the mapping and its joins."
        if self.kind == "ads":
            yield "Imported ads describe history and are not served; to serve them, `adloom produce ads` too."
        elif self.start is not None and self.end is not None:
            yield from self._event_lines(self.start, self.end)

    def _event_lines(self, start: int, end: int) -> Iterator[str]:
        yield f"Time span: {format_time(start)} to {format_time(end)}."
        yield f"Events: {_counts(self.types)}."
        if self.all_types != self.types:
            yield f"Events in all imports, which the click figures cover: {_counts(self.all_types)}."
        if self.click_rate is not None:
            yield f"Click rate: {self.click_rate:.2%}."
        elif "click" in self.all_types:
            yield "There is no click rate, as there are no impressions. Clicks alone train the retriever."
        if self.unlabelled_types:
            yield (
                f"For features only: {', '.join(self.unlabelled_types)}. A mapping's `values` can rename "
                "types, and training.conversion_types names those that are conversions."
            )
        yield f"Clicks with no impression: {self.clicks_without_impression:,}."
        if self.anonymous_impressions:
            yield (
                f"Impressions that no click can be joined to, and training leaves out: "
                f"{self.anonymous_impressions:,}. They have no user; map a session's id to user_id, "
                "or an impression's to decision_id."
            )
        hint = "; import the ads to give them attributes" if self.unknown_ads else ""
        yield f"Unknown ads: {self.unknown_ads:,}, in {self.events_with_unknown_ad:,} events{hint}."


def _counts(types: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {type_}" for type_, count in types.items())
