import json
import math

import pytest

from adloom.operators.features import (
    ad,
    context,
    cross,
    event,
    events,
    feature,
    hour,
    log1p,
    user,
    weekday,
    when,
)
from adloom.operators.features.compiler import compile_feature
from adloom.operators.features.definition import collect
from adloom.operators.features.graph import Graph
from adloom.schemas.errors import AdloomError
from tests.operators.features.feature_helpers import (
    ATTRIBUTES,
    compiled,
    engine_of,
    query_table,
    value_of,
)

clicks = events.where(event.type == "click")
age, price, unknown = context.age, ad.price, context.member
ROW = {
    "context__age": 30,
    "context__country": "DE",
    "context__segments": ["runner", "y"],
    "ad__price": 2.5,
    "ad__tags": ["x", "y", "z"],
    "ad__vector": [0.5, -1],
}
EVENTS = [{"ad_id": "a", "ad__tags": ["x", "x", "y"]}, {"ad_id": "b", "ad__tags": ["x"], "type": "view"}]
per_tag = clicks.by(ad.tags).count() / events.by(ad.tags).count()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (age, 30),
        (ad.tags, ["x", "y", "z"]),
        (ad.vector, [0.5, -1]),
        (ad.vector.is_null(), False),
        (ad["category"], None),
        ((age + 2) * price - 1 / price, 79.6),
        (-age // 7, -5),
        (-age % 7, 5),
        (price**2, 6.25),
        (abs(price - age), 27.5),
        (age / 0, None),
        (age % 0, None),
        (age**1000, None),
        (unknown**0, None),
        (log1p(age), math.log1p(30)),
        ((-age).log1p(), None),
        (age.clip(0, 18), 18),
        (age.clip(low=40), 40),
        ((age >= 30) & (age <= 30.0) & (price < age) & ~(price > age) & (age != 31) & (age == 30.0), True),
        (ad.category == "a", None),
        (ad.category != "a", None),
        (unknown & (age > 99), False),
        (unknown & (age > 1), None),
        (unknown | (age > 1), True),
        (unknown | (age > 99), None),
        (unknown.is_null(), True),
        (ad.category.fill_null("none"), "none"),
        (ad.category.fill_null(context.country), "DE"),
        (when(age > 18, "adult", "minor"), "adult"),
        (when(unknown, 1, price), 2.5),
        (when(age < 18, price), None),
        (context.country.is_in(["FR", "DE", "IT"]), True),
        (age.is_in(range(30)), False),
        (price.is_in({-1, 2.5}), True),
        (ad.category.is_in(["a"]), None),
        (context.segments.is_in(["y", "q"]), True),
        (ad.tags.contains("x"), True),
        (ad.tags.contains(context.country), False),
        (ad.tags.contains(context.segments), True),
        (age.bucketize([-5, 18, 30, 31]), 3),
        (price.bucketize([3]), 0),
        (hour(), 12),
        (hour("America/New_York"), 7),
        (weekday(), 3),
        (weekday("Pacific/Kiritimati"), 4),
        (cross(context.country, ad.category), None),
        (cross(context.country, ad.tags, buckets=1), [0, 0, 0]),
        (clicks.by(user.id).last(ad.id, n=3).contains(ad.id), True),
        (events.by(user.id).last(ad.id, n=3).length(), 2),
        (events.by().last(when(event.type == "view", "seen", ad.id), n=3), ["seen", "a"]),
        (events.by(hour()).count(), 2),
        (events.by().mean(event.type == "click"), 0.5),
        (per_tag, [0.5, 1, None]),
        (per_tag.fill_null(price), [0.5, 1, 2.5]),
        (when(per_tag > 0.6, ad.tags, "low"), ["low", "y", "low"]),
        (per_tag.sum(), 1.5),
        (per_tag.mean(), 0.75),
        (per_tag.min(), 0.5),
        (per_tag.max(), 1),
        (per_tag + events.by(context.segments).count(), None),
    ],
)
def test_expressions(expression, expected):
    found = value_of(expression, EVENTS, **ROW)
    assert found == (pytest.approx(expected) if isinstance(expected, float) else expected)
    assert isinstance(found, bool) == isinstance(expected, bool)


def test_crosses_spread_evenly_and_tell_their_parts_apart():
    graph = compiled(cross(user.id, ad.id, buckets=10))
    pairs = query_table([{"user_id": str(i), "ad_id": str(j)} for i in range(100) for j in range(100)])
    buckets = engine_of(graph).values(pairs, [graph.id]).column(graph.id).to_numpy().reshape(100, 100)
    assert all(880 < (buckets == bucket).sum() < 1120 for bucket in range(10))
    assert (buckets == buckets.T).mean() < 0.15


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (clicks.by(ad.id).count(window="7d"), clicks.by(ad.id).count(window="168h", hop="1h")),
        (clicks.by(ad.id, user.id).count(), clicks.by(user.id, ad.id).count()),
        (age + 1, 1.0 + age),
        (age > price, price < age),
        (age.is_in([2, 1, 2]), age.is_in((1, 2))),
        (
            clicks.where(age > 1).where(unknown).by().count(),
            events.where((unknown & (event.type == "click")) & (age > 1)).by().count(),
        ),
    ],
)
def test_features_that_mean_the_same_have_one_id(first, second):
    assert compiled(first, "one").id == compiled(second, "other").id


def test_features_that_differ_have_different_ids():
    by_ad = clicks.by(ad.id)
    different = [
        *(by_ad.count(window=window, hop=hop) for window in ("1d", "2d") for hop in ("1h", "1m")),
        *(by_ad.sum(age), by_ad.mean(age), by_ad.sum(price), by_ad.last(age), by_ad.last(age, n=1)),
        *(age - price, price - age, age < price, age <= price),
    ]
    assert len({compiled(each).id for each in different}) == len(different)


def test_ids_and_crosses_never_change():
    """Snapshots, releases and trained models hold them."""
    assert compiled(clicks.by(ad.id).count(window="7d")).id == "0b522842d33cfc68"
    assert value_of(cross(user.id, ad.id)) == 306751


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (ad.categry, "no field 'categry'; did you mean 'category'"),
        (context.weather, r"declare it under \[attributes.context\]"),
        (ad.category + 1, r"\+ needs numbers, not ad.category \(string\)"),
        (ad.category == 3, r"cannot mix ad.category \(string\) with 3"),
        (age == None, "use is_null"),  # noqa: E711
        (age == [1, 2], "only is_in"),
        (age + float("nan"), "nan is not a value"),
        (age.is_in([1, "a"]), "mixes types"),
        (age.is_in(range(100_001)), "keep it to 100,000"),
        (ad.category.contains("a"), "need a list"),
        (age.bucketize([2, 1]), "ascending"),
        (age.sum(), "needs a list"),
        (ad.vector * 2, "needs numbers"),
        (hour("Mars/Olympus"), "'Mars/Olympus' is not a time zone"),
        (cross(age, buckets=0), "buckets=0"),
        (event.value * 2, "event.value is outside any aggregate"),
        (event.timestamp, "event.timestamp is outside any aggregate"),
        (clicks.by(ad.id), r"events.by\(...\) is not a value"),
        (clicks.by("user_id").count(), "cannot take 'user_id'"),
        (clicks.by(event.type).count(), "event.type cannot be a key"),
        (clicks.by(ad.tags, context.segments).count(), "more than one list"),
        (clicks.by(ad.tags).last(age, n=2), "list of lists"),
        (clicks.by().count(window="7 days"), "window '7 days' is not a duration"),
        (clicks.by().count(window="0s"), "'0s' is empty"),
        (clicks.by().count(hop="1s"), "has no window"),
        (clicks.by().last(age, n=1001), "n=1001"),
        (clicks.by().sum(ad.category), r"sum\(\) needs numbers"),
        (clicks.by().distinct(ad.tags), "one value for each event"),
        (clicks.by().sum(clicks.by().count()), "takes another aggregate"),
        (events.where(event.value).by().count(), "needs a condition"),
        (events.where(ad.tags == "x").by().count(), "use contains"),
        (clicks.by(user.id).distinct("ad_id"), "got the constant 'ad_id'"),
        (events.where(event.value is not None).by().count(), "Python's True.*is_null"),
        (clicks.by().count("1h", hop="1d"), "longer than the window"),
        (clicks.by([user.id, ad.id]).count(), "one by one"),
        (ad.bid_micros, "events do not keep it"),
        (lambda: clicks.by().avg(age), "'avg' is not an aggregate; use one of count, sum, mean"),
        (lambda: clicks.by().where(age > 1), r"where\(\) before by"),
        (lambda: age == 1 & age > 0, "each comparison in parentheses"),
        (lambda: age > 1 and age < 5, r"write \(a\) & \(b\)"),
        (lambda: "x" in ad.tags, "use contains"),
        (lambda: clicks.count(), "group them first"),
        (lambda: None, "returns nothing"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: 3, "is the constant 3"),
        (lambda: sum(age * i for i in range(6000)), "over 10,000 operations"),
    ],
)
def test_a_mistake_names_the_feature_the_place_and_the_cure(expression, message):
    with pytest.raises(AdloomError, match=rf"Feature 'f' \(.*feature_\w+\.py:\d+\): .*{message}"):
        compiled(expression)


def defined(source):
    with collect() as found:
        exec(compile(source, "features.py", "exec"), globals() | {"feature": feature})
    return {each.name: each for each in found}


def test_an_error_points_at_the_line_that_is_wrong_and_others_still_compile():
    found = defined(
        "bad = events.where(event.kind == 1)\n"
        "@feature\ndef uses_bad():\n    return bad.by().count()\n"
        "@feature\ndef raises():\n    x = 1\n    return [][x]\n"
        "@feature\ndef good():\n    return age\n"
    )
    for name, line in (("uses_bad", 1), ("raises", 8)):
        with pytest.raises(AdloomError, match=rf"'{name}' \(features.py:{line}\)"):
            compile_feature(found[name], ATTRIBUTES)
    assert compile_feature(found["good"], ATTRIBUTES).id == compiled(age).id


def test_a_family_made_in_a_loop_keeps_each_turns_variables():
    found = defined(
        "for w in ('1h', '1d'):\n"
        "    @feature(name=f'clicks_{w}')\n    def _():\n        return clicks.by().count(window=w)\n"
    )
    for window in ("1h", "1d"):
        graph = compile_feature(found[f"clicks_{window}"], ATTRIBUTES)
        assert graph.id == compiled(clicks.by().count(window=window)).id


def test_features_build_on_others_in_any_order_but_not_in_a_circle():
    found = defined(
        "@feature\ndef total():\n    return later() + later\n"
        "@feature\ndef later():\n    return age * 2\n"
        "@feature\ndef hen():\n    return egg() + 1\n"
        "@feature\ndef egg():\n    return hen() + 1\n"
    )
    assert compile_feature(found["total"], ATTRIBUTES).id == compiled(age * 2 + age * 2).id
    with pytest.raises(AdloomError, match="in terms of itself"):
        compile_feature(found["hen"], ATTRIBUTES)


def test_a_very_deep_expression_compiles_and_runs():
    assert value_of(sum(age * i for i in range(3000)), **ROW) == 30 * sum(range(3000))


def test_a_name_must_be_fit_for_a_column():
    with pytest.raises(AdloomError, match="not a valid name"):
        compiled(age, "my feature")


@pytest.mark.parametrize(
    ("expression", "dtype", "per_candidate", "categorical"),
    [
        (clicks.by(user.id).last(ad.id, n=5), "string[]", False, True),
        (clicks.where(ad.price > 1).by(user.id).count(), "int", False, False),
        (clicks.by(ad.tags).count(), "int[]", True, False),
        (clicks.by(user.id).last(hour()).fill_null(24), "int", False, True),
        (clicks.by(hour()).count(), "int", False, False),
        (ad.vector, "float[2]", True, False),
    ],
)
def test_a_graph_says_how_a_model_should_take_it(expression, dtype, per_candidate, categorical):
    graph = compiled(expression)
    assert (graph.dtype, graph.per_candidate, graph.categorical) == (dtype, per_candidate, categorical)


def test_a_graph_survives_json_and_a_changed_or_newer_one_is_refused():
    graph = compiled(when(age.is_in([1, 2]), per_tag.max() * 0.1))
    text = json.dumps(graph.to_json())
    assert Graph.from_json(json.loads(text)) == graph
    with pytest.raises(AdloomError, match="damaged"):
        Graph.from_json(json.loads(text.replace("0.1", "0.2")))
    with pytest.raises(AdloomError, match="upgrade adloom"):
        Graph.from_json(graph.to_json() | {"format": 3})
