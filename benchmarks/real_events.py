"""The simulator's events as the docs tell users to send them: with a decision id and an RFC 3339 time."""

import pickle
import subprocess
import sys
from hashlib import md5

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.attributes import CONTEXT_PREFIX
from benchmarks.deployment import Deployment

_SIGN = """
import pickle, sys
from adloom.schemas.decisions import Decision, Signer
from adloom.schemas.settings import load_settings
settings, (*fields, contexts) = load_settings(sys.argv[1]), pickle.load(sys.stdin.buffer)
more = [{}] * len(contexts)
if "context" in Decision.__struct_fields__:
    from adloom.schemas.decisions.context import ContextCodec
    codec = ContextCodec(settings.attributes.context)
    more = [{"context": codec.pack(None, each)[0]} for each in contexts]
sign = Signer.from_settings(settings).sign
pickle.dump([sign(Decision(*row, **own)) for *row, own in zip(*fields, more)], sys.stdout.buffer)
"""


def as_sent(events: pa.Table, ads: pa.Table, deployment: Deployment) -> pa.Table:
    """The events with their times as text, and with ids that the deployment's own code has signed."""
    # An impression's click and conversion have the two numbers after its own.
    numbers = pc.list_element(pc.split_pattern(events["event_id"], "-"), 2).cast(pa.int64()).to_numpy()
    _, firsts, decision_of = np.unique(numbers // 3, return_index=True, return_inverse=True)
    shown = events.take(firsts)
    ads = ads.take(pc.index_in(shown["ad_id"], ads["ad_id"]))
    context = [name for name in events.column_names if name.startswith(CONTEXT_PREFIX)]
    fields = [
        shown["timestamp"].to_pylist(),
        [md5(name.encode()).hexdigest() for name in shown["event_id"].to_pylist()],  # as `Client` makes them
        *(shown[name].to_pylist() for name in ("user_id", "ad_id", "campaign_id", "position")),
        ads["bid_type"].to_pylist(),
        pc.divide(ads["bid_micros"], 2).to_pylist(),
        shown.select(context)
        .rename_columns([name.removeprefix(CONTEXT_PREFIX) for name in context])
        .to_pylist(),
    ]
    command = [sys.executable, "-P", "-c", _SIGN, deployment.settings.path("")]
    signed = subprocess.run(
        command, input=pickle.dumps(fields), stdout=subprocess.PIPE, env=deployment.env, check=True
    )
    columns = {
        "decision_id": pa.array(pickle.loads(signed.stdout)).take(decision_of),
        "timestamp": pc.strftime(events["timestamp"].cast(pa.timestamp("ms")), "%Y-%m-%dT%H:%M:%SZ"),
    }
    return pa.table({name: columns.get(name, events[name]) for name in events.column_names})
