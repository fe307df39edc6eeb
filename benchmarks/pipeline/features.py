"""The 20 windowed features of the throughput benchmark. peers/tiles.py computes the same."""

from adloom.operators.features import ad, event, events, feature, user

impressions = events.where(event.type == "impression")
clicks = events.where(event.type == "click")
conversions = events.where(event.type == "conversion")

for owner, key in {"user": user.id, "ad": ad.id}.items():
    for window in ("1h", "24h", "7d"):
        feature(impressions.by(key).count(window=window), name=f"{owner}_impressions_{window}")
        feature(clicks.by(key).count(window=window), name=f"{owner}_clicks_{window}")
        feature(conversions.by(key).sum(event.value, window=window), name=f"{owner}_value_{window}")
    feature(conversions.by(key).max(event.value, window="24h"), name=f"{owner}_largest_24h")
