"""Lists in cells, as JSON, Python, NumPy and PostgreSQL write them, or with a mark between the items."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from adloom.schemas.attributes import MAX_LIST_LENGTH
from adloom.schemas.errors import quoted
from adloom.schemas.mapping.numbers import MISSING
from adloom.schemas.settings.mapping import Expand

_BRACKETED = re.compile(r"""\[.*\]|\{.*\}|\(['"].*\)""", re.DOTALL)
_CALL = re.compile(r"""\w+\([\['"]""")  # array(['a']), c("a")
# NumPy puts no comma between items, and Python would join such strings into one.
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(\s+(?=['"]))?""")
# How other ad systems write a keyword's match type, or a negative. As plain words they mean something else.
_MARKED = re.compile(r'[\["“]|-[^\W\d]|.*\]$').match
_NUMBERS = re.compile(r"(?:[-+]?\.?\d[\d.eE+-]*+\s*+)++")


def list_values(cell: str, split: str | None) -> list[Any]:
    """A cell's items. Raises ValueError where they are not certain."""
    if is_bracketed := _BRACKETED.fullmatch(cell):
        inside = cell[1:-1].strip()
        if (values := _literal(f"[{inside}]")) is not None:
            return values
    else:
        inside = cell
    mark = split or next((mark for mark in "|;," if mark in inside), None)
    is_spaced = is_bracketed and not mark and len(inside.split()) > 1
    if is_spaced and _NUMBERS.fullmatch(inside):
        return inside.split()
    items = [item for item in map(str.strip, inside.split(mark or ",")) if item]
    has_quotes = is_bracketed and any(item[0] in "'\"" or item == "..." for item in items)
    if has_quotes or is_spaced or (not split and _CALL.match(cell)):
        raise ValueError(
            f'{quoted(cell)} is not a whole list in a known form; write it like ["a", "b"], '
            "or set `split` in a mapping"
        )
    return items


def list_texts(cell: str, split: str | None) -> list[str]:
    # Encoding refuses half of a surrogate pair, which JSON can spell.
    return [str(item).encode().decode() for item in list_values(cell, split) if item is not None]


def list_json(cell: str, split: str | None) -> str | None:
    """A list of texts and objects, as JSON. People also put one on each line, and a word for none."""
    if cell.strip().lower() in MISSING:
        return None
    if not split and not _BRACKETED.fullmatch(cell):
        cell = re.sub("[\r\n\uff0c\u3001]+", "|", cell)
    items = [item for item in list_values(cell, split) if item is not None]
    if any(isinstance(item, dict) for item in items):
        with suppress(ValueError):  # read again, since there its numbers became text
            items = [item for item in json.loads(cell, parse_constant=lambda _: None) if item is not None]
    items = [item if isinstance(item, dict) else str(item) for item in items]
    if marked := next((item for item in items if isinstance(item, str) and _MARKED(item)), None):
        raise ValueError(
            f'{quoted(marked)} has marks that are not read; write [{{"text": "boots", "match": "exact"}}], '
            "and put negative ones in negative_keywords"
        )
    return json.dumps(items, ensure_ascii=False, allow_nan=False, default=str).encode().decode()


def list_item(cell: str, number: int, split: str | None) -> str | None:
    """One item of a list, counted from 1."""
    items = list_texts(cell, split)
    return items[number - 1] if number <= len(items) else None


def vector(cell: str, split: str | None) -> list[float]:
    try:
        return [float(number) for item in list_texts(cell, split) for number in item.split()]
    except ValueError:
        raise ValueError(f"{quoted(cell)} is not a list of numbers; write it like [0.5, 1.5]") from None


def expanded(lists: list[Any], expand: Expand) -> list[tuple[Any, ...]]:
    """For each row that a row's lists give: its number, then its item of each. Empty lists give one row."""
    items = [
        list_values(each, expand.split) if isinstance(each, str) else [] if each is None else each
        for each in lists
    ]
    items = [each if isinstance(each, list) else [each] for each in items]
    count = max(map(len, items))
    if count > MAX_LIST_LENGTH or any(0 < len(each) < count for each in items):
        lengths = " and ".join(str(len(each)) for each in items)
        raise ValueError(
            f"the lists to expand have {lengths} items; give each as many, and at most {MAX_LIST_LENGTH}"
        )
    if not count:
        return [(None,) * (1 + len(lists))]
    return list(zip(range(1, count + 1), *(each or [None] * count for each in items), strict=True))


def _literal(text: str) -> list[Any] | None:
    with suppress(ValueError, RecursionError):
        return list(json.loads(text, parse_float=str))
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        values = list(ast.literal_eval(_STRING.sub(lambda m: m[1] + ("," if m[2] else ""), text)))
        return None if ... in values else values
    return None
