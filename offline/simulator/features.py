"""Features for the simulated marketplace."""

from adloom.operators.features import ad, context, event, events, feature, log1p, user

clicks = events.where(event.type == "click")
impressions = events.where(event.type == "impression")
conversions = events.where(event.type == "conversion")


def click_rate(*keys, window, prior=20):
    """Starts at one in ten, and moves as impressions outweigh the prior."""
    clicked = clicks.by(*keys).count(window=window)
    return (clicked + 0.1 * prior) / (impressions.by(*keys).count(window=window) + prior)


@feature
def recent_clicks():
    return clicks.by(user.id).last(ad.id, n=20)


@feature
def recent_categories():
    return clicks.by(user.id).last(ad.category, n=20)


@feature
def last_category():
    return clicks.by(user.id).last(ad.category)


@feature
def user_ctr_7d():
    return click_rate(user.id, window="7d")


@feature
def user_clicks_1h():
    return clicks.by(user.id).count(window="1h")


@feature
def user_spend_7d():
    return log1p(conversions.by(user.id).sum(event.value, window="7d"))


@feature
def ad_ctr_7d():
    return click_rate(ad.id, window="7d", prior=50)


@feature
def brand_ctr_7d():
    return click_rate(ad.brand, window="7d", prior=50)


@feature
def user_category_ctr_7d():
    return click_rate(user.id, ad.category, window="7d", prior=3)


@feature
def user_category_clicks():
    return clicks.by(user.id, ad.category).decayed_sum(1, half_life="2d")


@feature
def user_tag_clicks_7d():
    return clicks.by(user.id, ad.tags).count(window="7d").max()


@feature
def price_for_age():
    return (log1p(ad.price) - 3.4) * (context.age - 42)
