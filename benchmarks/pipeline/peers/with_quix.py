"""Quix Streams, exactly once. The input is keyed by user already, so only the ad's half is repartitioned."""

import tiles
from meter import Meter
from quixstreams import Application

meter = Meter()
app = Application(
    broker_address=meter.brokers,
    consumer_group=meter.topic,
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=5,
    consumer_extra_config={"fetch.queue.backoff.ms": 10},
    producer_extra_config={"linger.ms": 100},
    loglevel="WARNING",
)


def by_user(event, state):
    slim = [event["ad_id"], event["type"], event["timestamp"], event.get("value")]
    held = tiles.add(state.get("tiles"), *slim[1:])
    state.set("tiles", held)
    meter.count(event["user_id"], held)
    return slim


def by_ad(slim, state):
    held = tiles.add(state.get("tiles"), *slim[1:])
    state.set("tiles", held)
    meter.count(slim[0], held)


stream = app.dataframe(app.topic(meter.topic, key_deserializer="bytes"))
stream.apply(by_user, stateful=True).group_by(lambda slim: slim[0], name="ad").update(by_ad, stateful=True)
app.run()
