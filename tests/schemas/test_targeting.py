import json
import random

import pytest

from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.targeting import MAX_CLAUSES, MAX_DEPTH, MAX_VALUES, check_targeting, failing_clause
from tests.operators.index import cases

ATTRIBUTES = Attributes(context=cases.ATTRIBUTES.context | {"taste": "float[2]"})
ADULT = {"attribute": "age", "range": [18, None]}
STAFF = {"attribute": "segments", "in": ["staff"]}


def nested(depth):
    tree = ADULT
    for _ in range(depth - 1):
        tree = {"not": tree}
    return tree


def test_one_meaning_has_one_text():
    texts = {
        check_targeting({"attribute": "country", "in": ["FR", "7", "FR"]}, ATTRIBUTES),
        check_targeting({"in": [7, "FR"], "attribute": "country"}, ATTRIBUTES),
    }
    assert texts == {'{"attribute":"country","in":["7","FR"]}'}
    assert check_targeting({}, ATTRIBUTES) == '{"all":[]}'


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"all": [ADULT, {"attribute": "contry", "in": []}]}, r"targeting.all\[1\].*did you mean 'country'"),
        ({"attribute": ["age"], "in": []}, "not in .attributes.context"),
        ({"attribute": "age", "in": ["18"]}, "'age' with '18'"),
        ({"attribute": "age", "in": [None]}, "'age' with None"),
        ({"attribute": "member", "in": [1]}, "type bool"),
        ({"attribute": "country", "in": ["\ud800"]}, "type string"),
        ({"attribute": "country", "in": "DE"}, "write one of"),
        ({"attribute": "country", "range": ["A", "B"]}, "declared string"),
        ({"attribute": "age", "range": [1]}, "write one of"),
        ({"attribute": "age", "range": [True, 2]}, "with True"),
        ({"attribute": "spend", "range": [float("nan"), 2]}, "with nan"),
        ({"attribute": "spend", "range": [10**400, None]}, "type float"),
        ({"attribute": "taste", "in": []}, "vector"),
        ({"attribute": "age", "in": [1], "range": [1, 2]}, "write one of"),
        ({"all": [], "any": []}, "write one of"),
        ({"not": [ADULT]}, "targeting.not is"),
        ({"any": [{}]}, "write one of"),
        ("DE", "write one of"),
        (nested(MAX_DEPTH + 1), "nested more than"),
        ({"any": [ADULT] * MAX_CLAUSES}, "clauses"),
        ({"attribute": "age", "in": list(range(MAX_VALUES + 1))}, "values"),
    ],
)
def test_a_bad_tree_is_refused_with_its_place(tree, message):
    with pytest.raises(AdloomError, match=message):
        check_targeting(tree, ATTRIBUTES)


def test_the_limits_themselves_are_allowed():
    lists = {"attribute": "age", "in": list(range(MAX_VALUES))}
    for tree in (nested(MAX_DEPTH), {"any": [ADULT] * (MAX_CLAUSES - 1)}, lists):
        assert json.loads(check_targeting(tree, ATTRIBUTES)) == tree


def test_the_failing_clause_is_the_smallest_at_fault():
    tree = {"all": [{"all": [ADULT]}, {"not": STAFF}]}
    assert failing_clause(tree, {"age": 18}) is None
    assert failing_clause(tree, {}) == ADULT
    assert failing_clause(tree, {"age": 30, "segments": ["a", "staff"]}) == {"not": STAFF}
    assert failing_clause(None, {}) is None


def test_checking_keeps_a_trees_meaning():
    rng = random.Random(0)
    for _ in range(2000):
        tree, attributes = cases.random_tree(rng), cases.random_attributes(rng)
        passes = failing_clause(check_targeting(tree, ATTRIBUTES), attributes) is None
        assert passes == cases.matches(tree, attributes)


def test_a_leaf_on_an_ad_attribute_is_told_what_targeting_tests():
    with pytest.raises(AdloomError, match="describes ads, and targeting tests the attributes of the request"):
        check_targeting({"attribute": "look", "in": [1]}, cases.ATTRIBUTES)
