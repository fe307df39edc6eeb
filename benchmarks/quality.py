"""Model quality on public data, through adloom's own import, features and training.

Every figure is the mean over the seeds. KuaiRand is short-video recommendation, not advertising.
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from adloom.models.training.metrics import RankingMetrics
from adloom.offline.simulator import make_project
from adloom.offline.training import train
from adloom.offline.training.evaluation import Report
from adloom.schemas.settings import load_settings
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore
from benchmarks import quality_data
from benchmarks.harness import note, parser, report

PRUNED_SHARE = 0.875

Figures = dict[str, float]


def kuairand(root: Path, seed: int) -> Figures:
    from benchmarks.quality_peers import boosted_trees, dcn_v2, matrices

    recipe = _kuairand_recipe(root)
    # Pruning comes last in a run, so what that run reports as unpruned is the default model.
    pruned = _train(root, seed, recipe | {"training.ranker.prune": PRUNED_SHARE})
    settings = load_settings(root, recipe)
    parts = matrices(settings, ModelStore(Storage(settings)).load(pruned.version))
    return {
        **_ranking("adloom", pruned.unpruned),
        **_ranking("pruned", pruned.ranking),
        **_ranking("gbdt", boosted_trees(parts, seed)),
        **_ranking("dcn_v2", dcn_v2(parts, seed)),
        **_ranking("baseline", pruned.baseline.ranking),
        "pruned_conversion_auc": pruned.conversion.auc,
        "test_rows": pruned.rows["test"],
    }


def kuairand_with_bias(root: Path, seed: int) -> Figures:
    return _ranking(
        "adloom", _train(root, seed, _kuairand_recipe(root) | {"training.ranker.bias": True}).ranking
    )


def beauty(root: Path, seed: int) -> Figures:
    if not root.exists():
        quality_data.beauty(root, quality_data.data_folder())
    four, one = (_train(root, seed, {"training.retriever.experts": experts}) for experts in (4, 1))
    figures: Figures = {"test_clicks": four.retrieval.clicks, "items": four.retrieval.ads}
    for name, scores in {"four_experts": four, "one_expert": one, "popularity": four.popularity}.items():
        figures |= {
            f"{name}_hr10": scores.retrieval.recall["10"],
            f"{name}_ndcg10": scores.retrieval.ndcg_at_10,
        }
    return figures | _shares(four)


def simulator(root: Path, seed: int) -> Figures:
    """Clicks on ads that no training row has, against placing those ads at random."""
    if not root.exists():
        make_project(root, impressions=100_000)
    trained = _train(root, seed, {"training.ranker.epochs": 1})  # only the retriever is measured
    new = trained.new_ads.retrieval
    return {
        "new_ad_clicks": new.clicks,
        "new_ad_recall200": new.recall["200"],
        "random_recall200": 200 / new.ads,
        "recall200": trained.retrieval.recall["200"],
        "popularity_recall200": trained.popularity.retrieval.recall["200"],
        **_shares(trained),
    }


SETS: dict[str, Callable[[Path, int], Figures]] = {
    "kuairand": kuairand,
    "kuairand_with_bias": kuairand_with_bias,
    "beauty": beauty,
    "simulator": simulator,
}


def _kuairand_recipe(root: Path) -> dict[str, Any]:
    if not root.exists():
        quality_data.kuairand(root, quality_data.data_folder())
    # Only the ranker is measured on this set, so the retriever's training is cut short.
    return quality_data.KUAIRAND_TRAINING | {"training.retriever.epochs": 1}


def _train(root: Path, seed: int, overrides: dict[str, Any]) -> Report:
    return train(load_settings(root, overrides | {"training.seed": seed}))


def _ranking(name: str, metrics: RankingMetrics) -> Figures:
    return {
        f"{name}_{figure}": getattr(metrics, figure)
        for figure in ("auc", "normalized_entropy", "calibration")
    }


def _shares(trained: Report) -> Figures:
    return {f"gate_{name.replace(' ', '_')}": share for name, share in trained.gate_shares.items()}


def _ratios(figures: Figures) -> Figures:
    ratios = {}
    if auc := figures.get("kuairand_adloom_auc"):
        ratios["auc_minus_gbdt"] = auc - figures["kuairand_gbdt_auc"]
        ratios["auc_minus_dcn_v2"] = auc - figures["kuairand_dcn_v2_auc"]
        ratios["calibration"] = figures["kuairand_adloom_calibration"]
        ratios["pruning_auc_loss"] = auc - figures["kuairand_pruned_auc"]
    if "beauty_items" in figures:
        ratios["beauty_hr10"] = figures["beauty_four_experts_hr10"]
    if "simulator_recall200" in figures:
        ratios["new_ads_vs_random"] = (
            figures["simulator_new_ad_recall200"] / figures["simulator_random_recall200"]
        )
    return ratios


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="SEED")
    arguments.add_argument("--only", choices=SETS, action="append", help="run this set; may be repeated")
    options = arguments.parse_args()
    samples = defaultdict(list)
    with TemporaryDirectory(prefix="adloom-quality-") as folder:
        for name in options.only or SETS:
            for seed in options.seeds:
                found = SETS[name](Path(folder) / name, seed)
                note(
                    f"{name}, seed {seed}: " + ", ".join(f"{key} {value:.5g}" for key, value in found.items())
                )
                for key, value in found.items():
                    samples[f"{name}_{key}"].append(value)
    figures = {key: fmean(values) for key, values in samples.items()}
    report(figures, _ratios(figures), options.json)


if __name__ == "__main__":
    main()
