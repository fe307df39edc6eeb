"""faust-streaming's Tables, in memory, with uvloop and orjson.

It runs at least once, which is its faster mode. Only the ad's half is repartitioned.
"""

import asyncio

import faust
import tiles
import uvloop
from meter import Meter

meter = Meter()
loop = uvloop.new_event_loop()
asyncio.set_event_loop(loop)
app = faust.App(
    meter.topic,
    broker=f"kafka://{meter.brokers}",
    loop=loop,
    store="memory://",
    web_enabled=False,
    topic_partitions=meter.partitions,
    topic_disable_leader=True,
    stream_buffer_maxsize=65_536,
    broker_max_poll_records=10_000,
    broker_check_crcs=False,
    producer_linger=0.05,
    producer_max_batch_size=1 << 19,
    key_serializer="raw",
)
users, ads = app.Table("users"), app.Table("ads")
repartitioned = app.topic(f"{meter.topic}-by-ad", internal=True)


@app.agent(app.topic(meter.topic))
async def by_user(events):
    async for event in events:
        user, slim = event["user_id"], [event["ad_id"], event["type"], event["timestamp"], event.get("value")]
        held = users[user] = tiles.add(users.get(user), *slim[1:])
        meter.count(user, held)
        await repartitioned.send(key=slim[0], value=slim)


@app.agent(repartitioned)
async def by_ad(stream):
    async for ad, *rest in stream:
        held = ads[ad] = tiles.add(ads.get(ad), *rest)
        meter.count(ad, held)


faust.Worker(app, loop=loop, loglevel="ERROR", quiet=True).execute_from_commandline()
