"""Counters of what each user, video and author was shown and clicked, and each user's recent history."""

from adloom.operators.features import ad, context, event, events, feature, hour, user

impressions = events.where(event.type == "impression")
clicks = events.where(event.type == "click")

# About 45% of this log's impressions are clicked. A rate starts there, and moves as impressions add up.
MEAN_RATE = 0.45
PRIOR_IMPRESSIONS = 5

COUNTERS = {
    "user": ([user.id], None),
    "user_1h": ([user.id], "1h"),
    "user_24h": ([user.id], "24h"),
    "video": ([ad.id], None),
    "video_24h": ([ad.id], "24h"),
    "author": ([ad.advertiser_id], None),
    "user_tab": ([user.id, context.tab], None),
    "user_tag": ([user.id, ad.first_tag], None),
    "user_video": ([user.id, ad.id], None),
}

for name, (keys, window) in COUNTERS.items():
    shown = impressions.by(*keys).count(window=window)
    clicked = clicks.by(*keys).count(window=window)
    feature(shown, name=f"{name}_shown")
    feature(clicked, name=f"{name}_clicked")
    feature((clicked + MEAN_RATE * PRIOR_IMPRESSIONS) / (shown + PRIOR_IMPRESSIONS), name=f"{name}_rate")

feature(hour(), name="hour")
feature(clicks.by(user.id).last(ad.id, n=20), name="recent_clicks")
feature(impressions.by(user.id).last(ad.id, n=20), name="recent_impressions")
