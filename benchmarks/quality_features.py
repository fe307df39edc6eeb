"""KuaiRand's features in the quality benchmark: 27 counters and rates, the hour, and two histories."""

from adloom.operators.features import ad, context, event, events, feature, hour, user

impressions = events.where(event.type == "impression")
clicks = events.where(event.type == "click")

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
    feature((clicked + 2.25) / (shown + 5), name=f"{name}_rate")

feature(hour(), name="hour")
feature(clicks.by(user.id).last(ad.id, n=20), name="recent_clicks")
feature(impressions.by(user.id).last(ad.id, n=20), name="recent_impressions")
