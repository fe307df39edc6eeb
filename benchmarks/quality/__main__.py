"""Model quality on public data and on the simulator, through adloom's own import, features and training.

Every figure is the mean over the seeds. KuaiRand is short-video recommendation, not advertising.
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from adloom.storage.allocator import keep_freed_memory
from benchmarks.harness import note, parser, report
from benchmarks.quality.experiments import false_positives
from benchmarks.quality.following import following
from benchmarks.quality.ranking import kuairand, kuairand_variants
from benchmarks.quality.retrieval import beauty, flares

Figures = dict[str, float]

SETS: dict[str, Callable[[Path, int], Figures]] = {
    "kuairand": kuairand,
    "variants": kuairand_variants,
    "beauty": beauty,
    "flares": flares,
    "following": following,
    "experiments": false_positives,
}


def _ratios(figures: Figures) -> Figures:
    ratios = {}
    if auc := figures.get("kuairand_adloom_auc"):
        ratios["auc_minus_gbdt"] = auc - max(
            figures[f"kuairand_{name}_auc"] for name in ("lightgbm", "catboost")
        )
        ratios["calibration"] = figures["kuairand_adloom_calibration"]
        ratios["train_speed"] = figures["kuairand_train_speed"]
        ratios["kuairand_vs_trending"] = (
            figures["kuairand_recall200"] / figures["kuairand_trending_recall200"]
        )
    if auc := figures.get("variants_unpruned_auc"):
        ratios["auc_minus_dcn_v2"] = auc - figures["variants_dcn_v2_auc"]
        ratios["pruning_auc_loss"] = auc - figures["variants_pruned_auc"]
    if "beauty_hr10" in figures:
        ratios["beauty_hr10"] = figures["beauty_hr10"]
    if recall := figures.get("flares_recall200"):
        ratios["vs_trending"] = recall / figures["flares_trending_recall200"]
        ratios["new_ads_vs_trending"] = (
            figures["flares_new_ads_recall200"] / figures["flares_trending_new_ads_recall200"]
        )
    if daily := figures.get("following_daily_log_loss"):
        ratios["follow_gain"] = daily - figures["following_hourly_log_loss"]
        ratios["follow_cost"] = figures["following_update_cpu_s"] / figures["following_retraining_cpu_s"]
    if "experiments_false_positives" in figures:
        ratios["false_positives"] = figures["experiments_false_positives"]
    return ratios


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="SEED")
    arguments.add_argument("--only", choices=SETS, action="append", help="run this set; may be repeated")
    options = arguments.parse_args()
    samples = defaultdict(list)
    keep_freed_memory()  # as `adloom train` does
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
