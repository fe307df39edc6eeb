"""The window cases of OpenMLDB's test suite, put as features. Their times and windows are doubled."""

import json
import re
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pytest

from adloom.operators import features
from adloom.operators.features import context, event, events, feature, when
from adloom.operators.features.compiler import compile_feature
from adloom.schemas.attributes import Attributes
from adloom.schemas.tables import event_schema, query_schema
from tests.operators.features.feature_helpers import engine_of

# The cases that adloom's rules answer differently, by file and id, as docs/features.md lists them.
EMPTY_SUM = {
    "test_current_row": " ".join(map(str, [*range(23), 28, 29, 31, 32])),
    "test_udaf_function": "15 52 53",
    "test_window": "3 6 7 8",
    "test_window_row": "38",
    "test_window_row_range": "24-1 27-3 46 49 50",
    "test_window_union": "38 39",
    "window_attributes": "10 12",
}
OTHERWISE = {
    "later event": {"test_window": "12", "test_window_row": "13-2", "test_window_row_range": "16-2"},
    "null key": {"test_window": "15 17"},
    "overflow": {"test_window": "21"},
    "disabled upstream": {"test_window_union": "31"},
}

_DIFFERENCE = re.compile(r'\((.*)window="(\d+)ms", hop="1ms"\) - \1window="(\d+)ms", hop="1ms"\)\)')
_FRAME = re.compile(
    r"partition by (\w+) .* rows(_range)? between (\d+)s? (open )?preceding and (\d+)s? (open )?preceding"
    r"(?: maxsize (\d+))?"
)


@pytest.fixture(scope="module")
def cases(test_data):
    return json.loads((test_data / "openmldb" / "cases.json").read_text())["cases"]


def name_of(case):
    return Path(case["file"]).stem, case["id"]


def names(by_file):
    return {(file, id_) for file, ids in by_file.items() for id_ in ids.split()}


def columns(cases):
    return (
        (case, part, column)
        for case in cases
        for part in case["parts"]
        for column in part["columns"].values()
    )


def requests(part):
    """Each request's name and row, with the events that came before it."""
    logged = []
    for kind, time, name, values in part["steps"]:
        row = {"timestamp": time} | {f"context__{key}": value for key, value in values.items()}
        if kind == "event":
            logged.append(row | {"type": name, "event_id": f"{len(logged):04}"})
        else:
            yield name, row, list(logged)


def served(part, expression):
    attributes = Attributes(context=part["attributes"])
    graph = compile_feature(feature(expression, name="f"), attributes)
    asked, rows, seen = zip(*requests(part), strict=True)
    values = engine_of(graph).fold_and_query(
        pa.Table.from_pylist(seen[-1], event_schema(attributes)),
        pa.Table.from_pylist(list(rows), query_schema(attributes)),
        list(map(len, seen)),
        [graph.id],
    )
    return dict(zip(asked, values.column(graph.id).to_pylist(), strict=True))


def answers(part, column, text):
    expression = eval(text, {name: getattr(features, name) for name in features.__all__})
    found = served(part, expression[column["pick"]] if "pick" in column else expression)
    return {name: None if found[name] == column.get("blank") else found[name] for name in column["expected"]}


def newest_first(logged):
    return sorted(logged, key=lambda each: (each["timestamp"], each["event_id"]), reverse=True)


def by_the_rules(part, text):
    """A sum or a count over a window or the last rows, as the manual defines it."""
    key, value = (f"context__{name}" for name in (re.findall(r"context\.(\w+)", text) * 2)[:2])
    n, window = (int(found[1]) if (found := re.search(p, text)) else None for p in (r"n=(\d+)", r'"(\d+)ms'))
    found = {}
    for name, row, logged in requests(part):
        held = [e for e in newest_first(logged) if row[key] is not None and e[key] == row[key]]
        held = [e for e in held if window is None or e["timestamp"] >= row["timestamp"] - window][:n]
        found[name] = sum(e[value] for e in held) if "sum(" in text else len(held)
    return found


def test_answers_are_openmldbs_except_where_the_documented_rules_differ(cases):
    differing, other = {}, set().union(*map(names, OTHERWISE.values()))
    for case, part, column in columns(cases):
        found, expected = answers(part, column, column["feature"]), column["expected"]
        wrong = [name for name in expected if found[name] != pytest.approx(expected[name])]
        if wrong and name_of(case) in other:
            assert found == by_the_rules(part, column["feature"]), name_of(case)
        elif wrong:
            assert "sum" in column["sql"], name_of(case)
            assert {(found[name], expected[name]) for name in wrong} == {(0, None)}, name_of(case)
        if wrong:
            differing[id(case)] = name_of(case)
    assert set(differing.values()) == names(EMPTY_SUM) | other
    assert (len(cases), sum(bool(case["parts"]) for case in cases), len(differing)) == (394, 296, 59)


def test_an_offset_answers_as_openmldb_where_a_case_subtracts_one_window_from_another(cases):
    count = 0
    for case, part, column in columns(cases):
        if match := _DIFFERENCE.fullmatch(column["feature"]):
            start, far, near = match[1], int(match[2]), int(match[3])
            found = answers(part, column, f'{start}window="{far - near}ms", hop="1ms", offset="{near}ms")')
            expected = {name: value or 0 for name, value in column["expected"].items()}
            assert found == pytest.approx(expected), name_of(case)
            count += 1
    assert count >= 10


class Frame:
    """An SQL window: the rows whose place or age, counted back from the request, is from `near` to `far`."""

    def __init__(self, sql):
        key, self.by_time, far, far_open, near, near_open, most = _FRAME.search(sql := sql.lower()).groups()
        unit, least = (2000, 2) if self.by_time else (1, 1)
        self.far, self.near = (
            int(far) * unit - least * bool(far_open),
            int(near) * unit + least * bool(near_open),
        )
        self.key, self.most, self.only_union = key, most and int(most), "instance_not_in_window" in sql
        self.skipped = int(
            self.only_union or "exclude current_row" in sql
        )  # the request's row is not yet logged

    def values(self, row, logged, name):
        key = f"context__{self.key}"
        own = [e for e in logged if e[key] == row[key] and (e["type"] == "union" or not self.only_union)]
        return [
            e[f"context__{name}"]
            for place, e in enumerate(newest_first(own), self.skipped)
            if self.near <= (row["timestamp"] - e["timestamp"] if self.by_time else place) <= self.far
        ][: self.most]

    def expression(self, function, name):
        value = context[name]
        group = (events.where(event.type == "union") if self.only_union else events).by(context[self.key])
        if self.by_time:
            offset = max(self.near - 1, 0)
            window = {"window": f"{self.far - offset}ms", "hop": "1ms", "offset": f"{offset}ms"}
            if not self.most:
                return getattr(group, function.removesuffix("_value"))(value, **window)
            items = group.last(value, self.most, **window)
            return (
                items[0]
                if function == "last_value"
                else getattr(items, function.replace("count", "length"))()
            )
        items = group.last(value, self.far + 1 - self.skipped)
        held = [items[place - self.skipped] for place in range(self.near, self.far + 1)]
        return {
            "first_value": when(items.length() > self.near - self.skipped, items[-1]),
            "last_value": held[0],
            "max": reduce(lambda a, b: when(b > a, b, a), held),
            "min": reduce(lambda a, b: when(b < a, b, a), held),
        }[function]


FUNCTIONS = {
    "count": len,
    "max": lambda values: max(values, default=None),
    "min": lambda values: min(values, default=None),
    "first_value": lambda values: values[-1] if values else None,
    "last_value": lambda values: values[0] if values else None,
}


def test_columns_that_need_first_an_offset_or_an_index_equal_their_sql_frames(cases):
    # The file has no expected values for these. Those of the counts beside them vouch for the frames.
    checked = vouched = 0
    for case in cases:
        for sql in case["unfit"] if case["parts"] else ():
            call, part = (
                re.fullmatch(rf"({'|'.join(FUNCTIONS)})\((val1?)\) over (w1?)", sql),
                case["parts"][0],
            )
            if not call:
                continue
            frame, (function, name, window) = Frame(part["window"]), call.groups()
            held = {request: frame.values(row, logged, name) for request, row, logged in requests(part)}
            expected = {request: FUNCTIONS[function](values) for request, values in held.items()}
            assert served(part, frame.expression(function, name)) == expected, (name_of(case), sql)
            checked += 1
            for column in part["columns"].values():
                if column["sql"] == f"count({name}) over {window}":
                    assert {request: len(held[request]) for request in column["expected"]} == column[
                        "expected"
                    ]
                    vouched += 1
    assert (checked, vouched) == (22, 14)


def test_the_manual_lists_the_cases_that_differ():
    page = (Path(__file__).parents[3] / "docs" / "features.md").read_text()
    for by_file in (EMPTY_SUM, *OTHERWISE.values()):
        listed = "; ".join(f"`{file}` {', '.join(ids.split())}" for file, ids in by_file.items())
        assert listed.replace(", ".join(map(str, range(23))), "0 to 22") in page
