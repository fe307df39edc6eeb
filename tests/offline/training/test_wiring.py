from adloom.offline.training.wiring import wire
from adloom.operators.features import ad, events, user
from adloom.schemas.settings import Settings
from tests.operators.features.feature_helpers import ATTRIBUTES, compiled


def test_aggregates_that_select_a_columns_values_share_its_embeddings():
    def wired(expression):
        field = wire(Settings(attributes=ATTRIBUTES), [compiled(expression)], False)[-1]
        return field.kind, field.namespace

    by_user = events.by(user.id)
    assert wired(by_user.top(ad.id, n=5)) == wired(by_user.last(ad.id, n=5)) == ("history", "ad_id")
    for each in (by_user.first(ad.category), by_user.top(ad.category), by_user.top(ad.category, n=3)[1]):
        assert wired(each) == wired(by_user.last(ad.category)) == ("id", "ad__category")
