"""The feature compiler, which turns one feature's expression into a typed graph."""

import re
from itertools import pairwise
from typing import Any
from zoneinfo import ZoneInfo

from adloom.operators.features.definition import DefinitionError, Feature
from adloom.operators.features.expressions import Expr
from adloom.operators.features.graph import Graph, Node, ancestry, is_list, item_type
from adloom.operators.features.text_builder import TextBuilder
from adloom.operators.features.windows import aggregate, require_query_fields
from adloom.schemas.attributes import AD_PREFIX, CANDIDATE_PREFIX, CONTEXT_PREFIX, Attributes
from adloom.schemas.errors import AdloomError, quoted, suggestion
from adloom.schemas.words import DEFAULT_LANGUAGE

MAX_EXPRESSIONS = 10_000  # in one feature

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")

# Each built-in field: its type and the parameters of its node, of which the first is the column.
_FIELDS: dict[str, dict[str, tuple[str, ...]]] = {
    "user": {"id": ("string", "user_id")},
    "ad": {
        "id": ("string", "ad_id"),
        "campaign_id": ("string", "campaign_id"),
        "advertiser_id": ("string", "advertiser_id"),
    },
    "context": {},
    "candidate": {},
    "event": {
        "id": ("string", "event_id"),
        "type": ("string", "type"),
        "value": ("float", "value"),
        "position": ("int", "position"),
        "timestamp": ("int", "timestamp", "event"),
    },
}

_NOT_IN_EVENTS = ("bid_micros", "bid_type", "status", "starts_at", "ends_at")

# Operations on floats, and how an error names each.
_ARITHMETIC = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "modulo": "%",
    "power": "**",
    "least": "clip()",
    "greatest": "clip() or abs()",
    "log1p": "log1p()",
}


def compile_feature(feature: Feature, attributes: Attributes, language: str = DEFAULT_LANGUAGE) -> Graph:
    """The feature's graph. An error names the feature, the file, the line and the cure."""
    compiler = Compiler(attributes, language)
    try:
        if not isinstance(feature.name, str) or not _NAME.fullmatch(feature.name):
            raise DefinitionError(
                "that is not a valid name; pass name= with up to 128 letters, digits and _."
            )
        root = compiler.compile(feature)
        if root.op == "constant":
            raise DefinitionError(
                f"it is the constant {compiler.describe(root)}; use a field or an aggregate."
            )
        require_query_fields(compiler, [root], "is outside any aggregate", "use it in one, such as last(...)")
    except DefinitionError as error:
        raise AdloomError(
            f"Feature {quoted(feature.name)} ({error.place or feature.place}): {error}"
        ) from None
    return Graph(feature.name, tuple(ancestry([root.id], compiler.nodes)))


class Compiler(TextBuilder):
    """A translator from expressions to nodes, which checks them against the declared attributes."""

    def __init__(self, attributes: Attributes, language: str) -> None:
        super().__init__(language)
        self._declared = {
            "ad": (AD_PREFIX, attributes.ad),
            "context": (CONTEXT_PREFIX, attributes.context),
            "candidate": (CANDIDATE_PREFIX, attributes.candidate),
        }

    def compile(self, root: Expr) -> Node:
        # Not recursive, since a sum made in a loop is as deep as it is long.
        done: dict[int, Node] = {}
        begun: set[int] = set()
        stack = [root]
        while stack:
            expr = stack[-1]
            operands = (expr.body(),) if isinstance(expr, Feature) else expr.operands
            waiting = [each for each in operands if isinstance(each, Expr) and id(each) not in done]
            if waiting and id(expr) in begun:
                raise DefinitionError("it is defined in terms of itself; break the circle.", expr.place)
            begun.add(id(expr))
            if len(begun) > MAX_EXPRESSIONS:
                raise DefinitionError(f"it has over {MAX_EXPRESSIONS:,} operations; split it.")
            if waiting:
                stack += waiting[::-1]
                continue
            try:
                nodes = [
                    done[id(each)] if isinstance(each, Expr) else self.literal(each) for each in operands
                ]
                done[id(stack.pop())] = self._lower(expr, nodes)
            except DefinitionError as error:
                raise DefinitionError(str(error), expr.place) from None
        return done[id(root)]

    def _lower(self, expr: Expr, operands: list[Node]) -> Node:
        op = expr.op
        for node in operands if op not in ("contains", "bucketize", "overlap") else ():
            if node.op == "constant" and is_list(node.dtype):
                raise DefinitionError(f"{self.describe(node)} is a Python list; only is_in() takes one here.")
        if isinstance(expr, Feature):
            self.labels.setdefault(operands[0].id, expr.name)
            return operands[0]
        if op in _ARITHMETIC:
            return self.each(op, "float", *(self.number(node, _ARITHMETIC[op]) for node in operands))
        match op:
            case "field":
                return self._field(**expr.options)
            case "query":
                return self.text("query", "query")
            case "overlap":
                return self.overlap(*operands)
            case "words":
                return self.words(operands[0])
            case "item" | "index":
                return self._placed(op, *operands)
            case "length" if operands[0].dtype == "string" and self.is_text(operands[0]):
                return self.node(op, "int", self.words(operands[0]))
            case "contains" if operands[0].dtype == "string" and self.is_text(operands[0]):
                return self.has_words(*operands)
            case "aggregate":
                return aggregate(self, operands, expr.options)
            case "floor_divide":
                quotient = self.each("divide", "float", *(self.number(node, "//") for node in operands))
                return self.each("floor", "float", quotient)
            case "less" | "less_equal":
                return self.each(op, "bool", *(self.number(node, "< or >") for node in operands))
            case "equal":
                if any(node.dtype == "null" for node in operands):
                    raise DefinitionError("nothing equals None; use is_null().")
                return self.each(op, "bool", *self.alike(operands[0], operands[1], "== or !="))
            case "and" | "or":
                return self.connect(op, [self.condition(node, "& or |") for node in operands])
            case "not":
                return self.each(op, "bool", self.condition(operands[0], "~"))
            case "is_null":
                return self.node(op, "bool", operands[0])
            case "fill_null":
                value, fallback = self.alike(operands[0], operands[1], "fill_null()")
                return self.each(op, item_type(value.dtype), value, fallback)
            case "when":
                then, otherwise = self.alike(operands[1], operands[2], "when()")
                return self.each(
                    op, item_type(then.dtype), self.condition(operands[0], "when()"), then, otherwise
                )
            case "contains":
                return self._contains(*operands)
            case "bucketize":
                return self._bucketize(*operands)
            case "cross":
                return self._cross(operands, expr.options["buckets"])
            case "hour" | "weekday":
                return self.node(op, "int", params=("timestamp", _timezone(expr.options["timezone"])))
        return self._of_list(op, operands[0])

    def _field(self, owner: str, name: Any) -> Node:
        prefix, declared = self._declared.get(owner, ("", {}))
        known = {**{each: (dtype, prefix + each) for each, dtype in declared.items()}, **_FIELDS[owner]}
        if owner == "ad":  # projects had attributes of this name before it was a field
            known.setdefault("product_id", ("string", "product_id"))
        if not isinstance(name, str) or name not in known:
            if owner == "ad" and name in _NOT_IN_EVENTS:
                cure = (
                    ", since events do not keep it; send a copy among the ad's attributes, and declare that."
                )
            elif owner in self._declared:
                cure = f"; declare it under [attributes.{owner}] in adloom.toml."
            else:
                cure = f"; {owner} has {', '.join(known)}, and attributes are under ad and context."
            raise DefinitionError(
                f"{owner} has no field {quoted(name)}{suggestion(str(name), known) or cure}"
            )
        dtype, *params = known[name]
        if dtype == "text":
            return self.text(params[0], f"{owner}.{name}")
        node = self.node("input", dtype, params=tuple(params))
        self.labels[node.id] = f"{owner}.{name}"
        return node

    def _contains(self, items: Node, value: Node) -> Node:
        if not is_list(items.dtype):
            raise DefinitionError(
                f"is_in() and contains() need a list, not {self.describe(items)}; use == for one value."
            )
        items, value = self.alike(items, value, "is_in() or contains()")
        op = "contains"
        if items.op == "constant":
            op, items = "one_of", self.node("constant", items.dtype, params=tuple(sorted(set(items.params))))
        found = self.node(op, "bool" + "[]" * is_list(value.dtype), value, items)
        return self.node("any", "bool", found) if is_list(value.dtype) else found

    def _placed(self, op: str, given: Node, items: Node) -> Node:
        use = "[...]" if op == "item" else "index()"
        if not is_list(items.dtype):
            raise DefinitionError(f"{use} needs a list, not {self.describe(items)}; a text has .words().")
        several = "[]" * is_list(given.dtype)
        if op == "item":
            return self.node(op, item_type(items.dtype) + several, self.number(given, use), items)
        return self.node(op, "int" + several, *self.alike(given, items, use))

    def _bucketize(self, value: Node, boundaries: Node) -> Node:
        value, boundaries = self.number(value, "bucketize()"), self.number(boundaries, "bucketize()")
        fixed = boundaries.op == "constant" and is_list(boundaries.dtype)
        if not fixed or any(low >= high for low, high in pairwise(boundaries.params)):
            raise DefinitionError(
                f"bucketize() has the boundaries {self.describe(boundaries)}; list ascending numbers."
            )
        return self.node("bucketize", "int" + "[]" * is_list(value.dtype), value, boundaries)

    def _cross(self, values: list[Node], buckets: Any) -> Node:
        if not values:
            raise DefinitionError("cross() has no values; pass the fields to cross.")
        if type(buckets) is not int or not 1 <= buckets <= 2**53:
            raise DefinitionError(f"buckets={quoted(buckets)} is out of range; use an int from 1 to 2**53.")
        return self.each("bucket", "int", self.key(values, "cross()"), self.constant(buckets, "int"))

    def _of_list(self, op: str, items: Node) -> Node:
        use = f"{op.removeprefix('list_')}()"
        if not is_list(items.dtype):
            raise DefinitionError(
                f"{use} needs a list, not {self.describe(items)}; for events, write events.by(...).sum(x)."
            )
        return (
            self.node(op, "int", items) if op == "length" else self.node(op, "float", self.number(items, use))
        )


def _timezone(name: Any) -> str:
    try:
        return ZoneInfo(name).key
    except (LookupError, OSError, TypeError, ValueError):
        raise DefinitionError(
            f'{quoted(name)} is not a time zone; use a name such as "Europe/Berlin".'
        ) from None
