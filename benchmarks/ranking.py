"""The cost of scoring one request's 200 candidates on one core, from Arrow to probabilities.

The models have the default shapes and are trained briefly on the simulator. benchmarks.quality measures
what pruning and bias terms do to AUC.
"""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from adloom.models.interface import Requests
from adloom.models.runtime.trained import TrainedModel
from adloom.offline.features.point_in_time import features_at
from adloom.offline.simulator import Simulator, make_project
from adloom.offline.training import train
from adloom.offline.training.evaluation import graphs_of
from adloom.operators.tables.catalog import Catalog
from adloom.schemas.rows import ArrowRows, Rows
from adloom.schemas.settings import load_settings
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore
from benchmarks.harness import note, parser, report, time_in_turns
from benchmarks.quality.ranking import OWN_RANKER, PRUNED_SHARE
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


@dataclass
class Case:
    """A request with its candidates, and the ads of its history, all as the catalogue would give them."""

    model: TrainedModel
    candidates: pa.Table
    catalog: Catalog

    def __post_init__(self) -> None:
        self.request, self.ads = ArrowRows(self.candidates.slice(0, 1)), ArrowRows(self.candidates)
        self.all, self.each = np.array([CANDIDATES]), np.ones(CANDIDATES, np.int64)
        self.model.queries(Requests(self.request, self._take_history))

    def _take_history(self, hashes: np.ndarray) -> Rows:
        self.history = self.catalog.describe(hashes)
        return self.history

    def requests(self, look_up: bool = False) -> Requests:
        return Requests(self.request, self.catalog.describe if look_up else lambda _: self.history)

    def shared(self, look_up: bool = False) -> np.ndarray:
        return self.model.rank(self.requests(look_up), self.ads, self.all)[0]

    def unshared(self, look_up: bool = False) -> np.ndarray:
        """The request is still read out of Arrow once, but the kernel works on it for every candidate."""
        requests = self.requests(look_up)
        encoded = self.model.networks.encode(requests)
        repeated = {name: getattr(encoded, name).repeat(CANDIDATES, 0) for name in ("ids", "floats")}
        # The kernel wants a row of `history_ads` for each place in a history.
        ads, starts = encoded.history_ads, np.arange(CANDIDATES, dtype=np.int32)[:, None]
        repeated["history"] = (encoded.history + starts * len(ads)) * (encoded.history > 0)
        repeated["history_ads"] = np.tile(ads, (CANDIDATES, 1))
        requests.encoded[self.model] = encoded._replace(**repeated)
        return self.model.rank(requests, self.ads, self.each)[0]

    def as_pairs(self) -> np.ndarray:
        return self.model.rank(Requests(self.ads, self.catalog.describe), self.ads, self.each)[0]

    def with_torch(self) -> np.ndarray:
        networks = self.model.reference
        return networks.logits(networks.encode(self.requests()), self.ads, self.all)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=300)
    options = arguments.parse_args()
    with TemporaryDirectory(prefix="adloom-ranking-") as folder:
        root, sim = Path(folder), Simulator(users=500)
        make_project(root, sim, IMPRESSIONS)
        catalog = Catalog(load_settings(root).attributes)
        catalog.apply(sim.ads())

        def case(**ranker: Any) -> Case:
            model = trained(root, **ranker)
            return Case(model, candidates_of(root, sim, model), catalog)

        dense, pruned, biased = case(), case(prune=PRUNED_SHARE), case(bias=True)
        own = case(module=f"{OWN_RANKER}:Ranker")
        features = root / "features.py"
        features.write_text(
            features.read_text().replace("last(ad.id, n=20)", f"last(ad.id, n={LONG_HISTORY})")
        )
        long = case(history=LONG_HISTORY)
    np.testing.assert_equal(dense.unshared(), dense.shared())
    np.testing.assert_equal(dense.as_pairs(), dense.shared())

    torch.set_num_threads(1)
    contenders = {
        "user_towers": lambda: dense.model.queries(dense.requests()),
        "rank_with_torch": dense.with_torch,
        "rank": dense.shared,
        "rank_unshared": dense.unshared,
        "rank_with_look_up": lambda: dense.shared(look_up=True),
        "rank_with_look_up_unshared": lambda: dense.unshared(look_up=True),
        "rank_as_pairs": dense.as_pairs,
        "rank_long_history": long.shared,
        "rank_long_history_unshared": long.unshared,
        "rank_own_module": own.shared,
        "rank_pruned": pruned.shared,
        "rank_with_bias": biased.shared,
    }
    seconds = time_in_turns(contenders, options.rounds, shuffle=True)
    counted = collectives(dense.model.config.fields, dense.candidates)
    figures = {f"{name}_ms": 1000 * value for name, value in seconds.items()}
    figures["long_history_ads"] = len(long.candidates["feature__recent_clicks"][0])
    for name, ranker in {"dense": dense.model.ranker, "pruned": pruned.model.ranker}.items():
        figures[f"{name}_weights"] = sum(p.numel() for p in ranker.parameters()) - ranker.table.numel()
    ratios = {
        "compiled_vs_torch": seconds["rank_with_torch"] / seconds["rank"],
        **{
            f"shared_vs_unshared{variant}": seconds[f"rank{variant}_unshared"] / seconds[f"rank{variant}"]
            for variant in ("", "_with_look_up", "_long_history")
        },
        "shared_vs_pairs": seconds["rank_as_pairs"] / seconds["rank_with_look_up"],
        "own_module_cost": seconds["rank_own_module"] / seconds["rank"],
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
