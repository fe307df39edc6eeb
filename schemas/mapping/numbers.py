"""Numbers as people write them: with a decimal comma, grouped thousands or a typographic minus."""

import math
import re
import unicodedata
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.errors import quoted

MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[+-]?\d{1,3}(,\d{2,3})*,\d{3}(\.\d*)?", re.ASCII)
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}", re.ASCII)
_SWAP_MARKS = str.maketrans(".,", ",.")
# Cells that can be read only with that decimal mark.
_PROOF = {
    mark: rf"\d[{mark}](\d{{1,2}}|\d{{4,}})$|(^-?0|\d{{4}})[{mark}]\d+$|\d[{other}]\d{{3}}[.,]\d"
    for mark, other in (".,", ",.")
}


class Ambiguous(Exception):
    """A cell that has two readings, so that the whole file needs a setting."""

    def __init__(self, cell: str, hint: str) -> None:
        super().__init__(f"{quoted(cell)} can be read in two ways; {hint}")
        self.cell = cell


class NumberParser:
    """A reader of one file's or topic's numbers. `mark` is the decimal mark, or None until proved."""

    def __init__(self, mark: str | None, separator: str | None) -> None:
        self._mark = mark or (None if separator else ".")
        # Spreadsheets write semicolons just where the comma is taken as the decimal mark.
        self._point_is_safe = separator != ";"

    @property
    def is_plain(self) -> bool:
        """Whether a point is a decimal point."""
        return self._mark == "." or (self._mark is None and self._point_is_safe)

    def learn(self, cells: pa.Array) -> None:
        if self._mark is None:
            counts = {m: pc.match_substring_regex(cells, proof).true_count for m, proof in _PROOF.items()}
            if counts["."] != counts[","]:
                self._mark = max(counts, key=counts.__getitem__)

    def exact(self, cell: str) -> Decimal | None:
        text = re.sub(r"(?<=\d)[ '\u2019](?=\d{3})", "", unicodedata.normalize("NFKC", cell).strip().lower())
        if text in MISSING or text.lstrip("+-") in ("inf", "infinity"):
            return None
        text = re.sub(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", text.replace("\u2212", "-"))
        either = _EITHER_WAY.fullmatch(text)
        if either and self._mark is None and (either[1] == "," or not self._point_is_safe):
            raise Ambiguous(cell, 'set `decimal` to "." or "," under [file] in a mapping')
        text = text.translate(_SWAP_MARKS) if self._mark == "," else text
        text = text.replace(",", "") if _GROUPED.fullmatch(text) else text
        if not _NUMBER.fullmatch(text):
            mark = "comma" if self._mark == "," else "point"
            raise ValueError(
                f"{quoted(cell)} is not a number; write digits with a decimal {mark} and no unit"
            )
        return Decimal(text)

    def real(self, cell: str, scale: float = 1) -> float | None:
        number = self.exact(cell)
        return None if number is None or not math.isfinite(scaled := float(number) * scale) else scaled

    def whole(self, cell: str, scale: float = 1) -> int | None:
        """A scaled number is rounded, as money to micros; any other must be whole already."""
        if (number := self.exact(cell)) is None:
            return None
        rounded = (number * Decimal(str(scale))).to_integral_value()
        if (scale == 1 and rounded != number) or abs(rounded) >= 2**63:
            raise ValueError(f"{quoted(cell)} is not a whole number of 64 bits; mend it, or set a `scale`")
        return int(rounded)
