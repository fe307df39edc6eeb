"""The receipt of an erasure: what went, and what remains where, and until when. It names no user."""

from collections.abc import Iterator

from msgspec import Struct

from adloom.schemas.text import printable
from adloom.schemas.times import format_time


class Remnant(Struct):
    """Something of the users that `forget` cannot take away. `until` is null where no time is known."""

    where: str
    what: str
    until: int | None = None


class ErasureReceipt(Struct):
    """`users` were asked for, of whom `already_erased` were on the list. `problems` name files left.

    `rewritten` counts, for each place, the files that this run replaced or deleted.
    """

    time: int
    data_dir: str
    users: int
    already_erased: int
    rewritten: dict[str, int]
    remains: list[Remnant]
    problems: list[str]

    def lines(self) -> Iterator[str]:
        """The receipt for people."""
        return map(printable, self._lines())

    def _lines(self) -> Iterator[str]:
        again = f", of whom {self.already_erased:,} had been erased before" if self.already_erased else ""
        who = f"{self.users:,} user{'s' * (self.users != 1)}" if self.users else "everybody on the list again"
        done = "Partly erased" if self.problems else "Erased"
        yield f"{done} {who}{again}, at {format_time(self.time)}, in {self.data_dir}."
        yield "Workers and intakes that share it stop using them within seconds, and for good."
        yield ""
        changed = {place: count for place, count in self.rewritten.items() if count}
        yield "Files rewritten or deleted:" if changed else "No stored file had them."
        yield from (f"  {place}: {count:,}" for place, count in changed.items())
        yield ""
        yield "What remains:"
        for each in self.remains:
            until = "" if each.until is None else f", until {format_time(each.until)}"
            yield f"  {each.where}{until}: {each.what}"
        if self.problems:
            yield ""
            yield "Not erased, so mend these and run it again:"
            yield from (f"  {problem}" for problem in self.problems)
