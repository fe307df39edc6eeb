"""Each feature is checked, released and rolled back alone. Try `adloom features check`."""

from adloom.operators.features import ad, event, events, feature, user

clicks = events.where(event.type == "click")
impressions = events.where(event.type == "impression")


@feature
def ad_ctr_7d():
    return (clicks.by(ad.id).count(window="7d") + 1) / (impressions.by(ad.id).count(window="7d") + 20)


@feature
def ad_clicks_1h():  # a number of the ad alone also moves it in retrieval, so one that is trending is found
    return clicks.by(ad.id).count(window="1h")


@feature
def user_clicks_1h():
    return clicks.by(user.id).count(window="1h")


@feature
def user_category_clicks_7d():
    return clicks.by(user.id, ad.category).count(window="7d")


@feature
def recent_clicks():
    return clicks.by(user.id).last(ad.id, n=50)
