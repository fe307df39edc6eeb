"""The features under test. `audit.expected_features` computes each of them the slow way."""

from adloom.operators.features import ad, event, events, feature, user

clicks = events.where(event.type == "click")


@feature
def user_events():
    return events.by(user.id).count()


@feature
def user_value_1d():
    return events.by(user.id).sum(event.value, window="1d")


@feature
def recent_clicks():
    return clicks.by(user.id).last(ad.id, n=5)


@feature
def ad_events():
    return events.by(ad.id).count()


@feature
def pair_clicks():
    return clicks.by(user.id, ad.id).count()


# Released during the faults, so the workers backfill it.
@feature
def user_category_events():
    return events.by(user.id, ad.category).count()
