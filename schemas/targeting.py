"""The language of targeting and filters: its checks, its canonical form and its meaning, written plainly."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from adloom.schemas.attributes import Attributes, AttributeType, parse_type
from adloom.schemas.errors import AdloomError, quoted, suggestion

Clause = dict[str, Any]

MAX_DEPTH = 16
MAX_CLAUSES = 250  # the index numbers an ad's conditions with one byte
MAX_VALUES = 50_000
AD_ID_FIELDS = ("ad_id", "campaign_id", "advertiser_id", "product_id")

_SHAPES = (
    '{"all": [...]}, {"any": [...]}, {"not": {...}}, {"attribute": NAME, "in": [...]} '
    'or {"attribute": NAME, "range": [LOW, HIGH]}'
)
_SIDES = {
    "targeting": ("context", ": it describes ads, and targeting tests the attributes of the request."),
    "filter": ("ad", ": it describes requests, and a filter tests the attributes of the ad."),
}


def check_targeting(tree: Any, attributes: Attributes) -> str:
    """An ad's targeting as canonical JSON. Raises AdloomError, naming the clause at fault."""
    checker = _Checker("targeting", attributes.context, attributes.ad)
    return json.dumps(checker.tree(tree), separators=(",", ":"))


def check_filter(tree: Any, attributes: Attributes) -> Clause:
    """A request's filter in canonical form. Raises AdloomError, naming the clause at fault."""
    declared = dict.fromkeys(AD_ID_FIELDS, "string") | attributes.ad
    return _Checker("filter", declared, attributes.context).tree(tree)


def leaves_of(clause: Clause) -> Iterator[Clause]:
    if "attribute" in clause:
        yield clause
    for part in parts_of(clause):
        yield from leaves_of(part)


def parts_of(clause: Clause) -> list[Clause]:
    return [clause["not"]] if "not" in clause else clause.get("all") or clause.get("any") or []


def failing_clause(tree: Clause | str | None, values: Mapping[str, Any]) -> Clause | None:
    """The clause of a checked tree that these attributes fail, or None if they match."""
    if tree is None:
        return None
    clause: Clause = json.loads(tree) if isinstance(tree, str) else tree
    if "all" in clause:
        return next(filter(None, (failing_clause(part, values) for part in clause["all"])), None)
    if "any" in clause:
        holds = any(failing_clause(part, values) is None for part in clause["any"])
    elif "not" in clause:
        holds = failing_clause(clause["not"], values) is not None
    else:
        holds = _leaf_holds(clause, values.get(clause["attribute"]))
    return None if holds else clause


def is_number(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and not isinstance(value, bool)


def _leaf_holds(leaf: Clause, value: Any) -> bool:
    if "in" in leaf:
        return not set(leaf["in"]).isdisjoint(value if isinstance(value, list) else [value])
    low, high = leaf["range"]
    return is_number(value) and (low is None or low <= value) and (high is None or value <= high)


class _Checker:
    """A checker of one tree, which counts its clauses and values."""

    def __init__(self, field: str, declared: Mapping[str, str], of_other_side: Mapping[str, str]) -> None:
        self._field, self._declared, self._of_other_side = field, declared, of_other_side
        self._clauses = 0
        self._values = 0

    def tree(self, tree: Any) -> Clause:
        return self.clause({"all": []} if tree == {} else tree, self._field, 1)

    def clause(self, tree: Any, place: str, depth: int) -> Clause:
        self._clauses += 1
        if depth > MAX_DEPTH:
            raise AdloomError(f"{self._field} is nested more than {MAX_DEPTH} deep; flatten it.")
        if self._clauses > MAX_CLAUSES:
            raise AdloomError(f"{self._field} has more than {MAX_CLAUSES} clauses; join values with 'in'.")
        keys = set(tree) if isinstance(tree, dict) else None
        if keys in ({"all"}, {"any"}):
            ((word, parts),) = tree.items()
            if isinstance(parts, list):
                return {
                    word: [self.clause(p, f"{place}.{word}[{i}]", depth + 1) for i, p in enumerate(parts)]
                }
        elif keys == {"not"}:
            return {"not": self.clause(tree["not"], f"{place}.not", depth + 1)}
        elif keys == {"attribute", "in"} and isinstance(tree["in"], list):
            return {"attribute": tree["attribute"], "in": self._members(tree, place)}
        elif keys == {"attribute", "range"} and isinstance(tree["range"], list) and len(tree["range"]) == 2:
            return {"attribute": tree["attribute"], "range": self._bounds(tree, place)}
        raise AdloomError(f"{place} is {quoted(tree)}; write one of {_SHAPES}.")

    def _type(self, leaf: Clause, place: str) -> AttributeType:
        name = leaf["attribute"]
        if not isinstance(name, str) or name not in self._declared:
            hint = suggestion(str(name)[:80], self._declared) or "; declare it there."
            section, mix_up = _SIDES[self._field]
            if isinstance(name, str) and name in self._of_other_side:
                hint = mix_up
            raise AdloomError(f"{place} uses {quoted(name)}, which is not in [attributes.{section}]{hint}")
        return parse_type(self._declared[name])

    def _members(self, leaf: Clause, place: str) -> list[Any]:
        declared = self._type(leaf, place)
        if declared.kind == "vector":
            raise AdloomError(f"{place} tests the vector {leaf['attribute']!r}; test another attribute.")
        self._values += len(leaf["in"])
        if self._values > MAX_VALUES:
            raise AdloomError(f"{self._field} lists more than {MAX_VALUES:,} values; test a wider attribute.")
        member = parse_type("string") if declared.kind == "string[]" else declared
        return sorted({_checked(member, value, leaf, place) for value in leaf["in"]})

    def _bounds(self, leaf: Clause, place: str) -> list[Any]:
        declared = self._type(leaf, place)
        if declared.kind not in ("int", "float"):
            raise AdloomError(
                f"{place} has a range on {leaf['attribute']!r}, which is declared {declared}; "
                "use 'in', or declare it int or float."
            )
        number = parse_type("float")
        return [
            bound
            if bound is None or (declared.kind == "int" and is_number(bound))
            else _checked(number, bound, leaf, place)
            for bound in leaf["range"]
        ]


def _checked(declared: AttributeType, value: Any, leaf: Clause, place: str) -> Any:
    try:
        checked = declared.check(value)
        if isinstance(checked, str):
            checked.encode()  # a lone surrogate is not text
    except (ValueError, OverflowError):
        checked = None
    if checked is None:
        raise AdloomError(
            f"{place} compares {leaf['attribute']!r} with {quoted(value)}; give a value of type {declared}."
        )
    return checked
