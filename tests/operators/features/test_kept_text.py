import pytest

from adloom.operators.features import events, query, user
from tests.operators.features.feature_helpers import value_of


@pytest.mark.parametrize("kept", ["last", "first", "top"])
def test_a_constant_is_stemmed_like_the_text_that_an_aggregate_kept(kept):
    searched = getattr(events.by(user.id), kept)(query)
    assert value_of(searched == "Red Boots", [{"query": "red boot"}]) is True
    assert value_of(searched == "Red Boots", [{"query": "blue boots"}]) is False
