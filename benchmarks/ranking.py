"""The cost of scoring one request's 200 candidates on one core, from Arrow to probabilities.

The models have the default shapes and are trained briefly on the simulator. benchmarks.quality measures
what pruning and bias terms do to AUC.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from adloom.models.trained import TrainedModel
from adloom.offline.point_in_time import features_at
from adloom.offline.simulator import Simulator, make_project
from adloom.offline.training import train
from adloom.offline.training.evaluation import graphs_of
from adloom.schemas.settings import load_settings
from adloom.streams.model_store import ModelStore
from adloom.streams.storage import Storage
from benchmarks.harness import note, parser, report, time_in_turns
from benchmarks.quality import PRUNED_SHARE
from benchmarks.ranking_collectives import collectives

CANDIDATES = 200
IMPRESSIONS = 20_000
LONG_HISTORY = 50


def trained(root: Path, **ranker: Any) -> TrainedModel:
    note(f"training with {ranker or 'the defaults'}")
    overrides = {f"training.ranker.{name}": value for name, value in (ranker | {"epochs": 1}).items()}
    settings = load_settings(root, overrides | {"training.retriever.epochs": 1, "device": "cpu"})
    return ModelStore(Storage(settings)).load(train(settings).version)


def candidates_of(root: Path, sim: Simulator, model: TrainedModel) -> pa.Table:
    """The busiest user at the end of history, with every feature's value for each of 200 ads."""
    events = sim.events(IMPRESSIONS)
    user = events.filter(pa.compute.equal(events["user_id"], "user-0")).take(np.zeros(CANDIDATES, int))
    rows = sim.ads(0, CANDIDATES).drop_columns("timestamp")
    for name in ["user_id", *(name for name in user.schema.names if name.startswith("context__"))]:
        rows = rows.append_column(name, user[name])
    rows = rows.append_column("timestamp", pa.array([sim.end] * CANDIDATES))
    return next(features_at(load_settings(root), graphs_of([model]), [rows])).combine_chunks()


def rank_unshared(model: TrainedModel, request: pa.Table, candidates: pa.Table) -> np.ndarray:
    """The request is still read out of Arrow once, but the same kernel works on it for every candidate."""
    reading, each = model.read(request), np.zeros(len(candidates), np.int64)
    repeated = {name: getattr(reading.encoded, name)[each] for name in ("ids", "floats", "history")}
    return reading._replace(encoded=reading.encoded._replace(**repeated)).rank(candidates)[0]


def rank_with_torch(model: TrainedModel, request: pa.Table, candidates: pa.Table) -> np.ndarray:
    return model.reference.logits(model.reference.encode(request, None), candidates)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=300)
    options = arguments.parse_args()
    with TemporaryDirectory(prefix="adloom-ranking-") as folder:
        root, sim = Path(folder), Simulator(users=500)
        make_project(root, sim, IMPRESSIONS)
        dense, pruned, biased = trained(root), trained(root, prune=PRUNED_SHARE), trained(root, bias=True)
        even = trained(root, request_hidden=dense.ranker.settings.hidden)
        candidates = candidates_of(root, sim, dense)
        features = root / "features.py"
        features.write_text(
            features.read_text().replace("last(ad.id, n=20)", f"last(ad.id, n={LONG_HISTORY})")
        )
        long = trained(root, history=LONG_HISTORY)
        long_candidates = candidates_of(root, sim, long)
    request, long_request = candidates.slice(0, 1), long_candidates.slice(0, 1)
    np.testing.assert_equal(
        rank_unshared(dense, request, candidates), dense.read(request).rank(candidates)[0]
    )

    torch.set_num_threads(1)
    seconds = time_in_turns(
        {
            "user_towers": lambda: dense.read(request).query(),
            "rank_with_torch": lambda: rank_with_torch(dense, request, candidates),
            "rank": lambda: dense.read(request).rank(candidates),
            "rank_unshared": lambda: rank_unshared(dense, request, candidates),
            "rank_as_pairs": lambda: dense.read(candidates).rank(candidates),
            "rank_long_history": lambda: long.read(long_request).rank(long_candidates),
            "rank_long_history_unshared": lambda: rank_unshared(long, long_request, long_candidates),
            "rank_even_widths": lambda: even.read(request).rank(candidates),
            "rank_even_widths_unshared": lambda: rank_unshared(even, request, candidates),
            "rank_pruned": lambda: pruned.read(request).rank(candidates),
            "rank_with_bias": lambda: biased.read(request).rank(candidates),
        },
        options.rounds,
        shuffle=True,
    )
    counted = collectives(dense.blueprint.fields, candidates)
    figures = {f"{name}_ms": 1000 * value for name, value in seconds.items()}
    figures["long_history_ads"] = len(long_request["feature__recent_clicks"][0])
    for name, model in {"dense": dense, "pruned": pruned}.items():
        figures[f"{name}_weights"] = (
            sum(p.numel() for p in model.ranker.parameters()) - model.ranker.table.numel()
        )
    ratios = {
        "compiled_vs_torch": seconds["rank_with_torch"] / seconds["rank"],
        "shared_vs_unshared": seconds["rank_unshared"] / seconds["rank"],
        "shared_vs_pairs": seconds["rank_as_pairs"] / seconds["rank"],
        "shared_vs_unshared_long_history": seconds["rank_long_history_unshared"]
        / seconds["rank_long_history"],
        "shared_vs_unshared_even_widths": seconds["rank_even_widths_unshared"] / seconds["rank_even_widths"],
        "pruned_vs_dense": seconds["rank"] / seconds["rank_pruned"],
        "no_bias_vs_bias": seconds["rank_with_bias"] / seconds["rank"],
        **{
            f"all_sharded_{what}_vs_delegated": counted[f"all_sharded_{what}_per_step"]
            / counted[f"delegated_{what}_per_step"]
            for what in ("collectives", "bytes")
        },
    }
    report(figures | counted, ratios, options.json)


if __name__ == "__main__":
    main()
