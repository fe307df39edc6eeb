"""An import's report."""

from collections.abc import Iterator

from msgspec import Struct

from adloom.schemas.times import format_time


class ImportReport(Struct):
    """An import's counts. Rows read = imported + repeated + refused; `types` also counts labels' events."""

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

    def lines(self) -> Iterator[str]:
        """The report for people."""
        yield (
            f"Read {self.rows_read:,} rows: {self.rows_imported:,} imported, "
            f"{self.rows_repeated:,} repeated, {self.rows_refused:,} refused."
        )
        yield from (f"  {refusal}" for refusal in self.first_refusals)
        if self.refused_file:
            yield f"Every refused row is in {self.refused_file}, with its reason."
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
        yield "Events: " + ", ".join(f"{count:,} {type_}" for type_, count in self.types.items()) + "."
        if self.click_rate is not None:
            yield f"Click rate: {self.click_rate:.2%}."
        elif self.rows_imported:
            yield "None is an impression, which training needs; a mapping's `values` can rename types."
        yield f"Clicks with no impression: {self.clicks_without_impression:,}."
        hint = "; import the ads to give them attributes" if self.unknown_ads else ""
        yield f"Unknown ads: {self.unknown_ads:,}, in {self.events_with_unknown_ad:,} events{hint}."
