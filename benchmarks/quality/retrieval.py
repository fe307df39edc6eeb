"""The retriever: on Amazon Beauty, and beside trending on simulated ads that flare and fade."""

from pathlib import Path

from adloom.offline.simulator import Simulator, make_project
from adloom.offline.training import train
from adloom.offline.training.evaluation import Report
from adloom.schemas.settings import Settings, load_settings
from benchmarks.quality import data

_AS_INIT_WRITES = '\nfeature(clicks.by(ad.id).count(window="1h"), name="ad_clicks_1h")\n'


def beauty(root: Path, seed: int) -> dict[str, float]:
    if not root.exists():
        data.beauty(root, data.data_folder())
    trained = train(load_settings(root, {"training.seed": seed}))
    found, popular = trained.retrieval, trained.popularity.retrieval
    return {
        "test_clicks": found.clicks,
        "items": found.ads,
        "hr10": found.recall["10"],
        "ndcg10": found.ndcg_at_10,
        "popularity_hr10": popular.recall["10"],
        "popularity_ndcg10": popular.ndcg_at_10,
        "epochs": trained.curves["retriever"].epochs[-1],
    }


def flares(root: Path, seed: int) -> dict[str, float]:
    sim = Simulator(seed, ads=10_000, days=4, flares=0.5)
    settings = simulated_project(root / str(seed), sim, 200_000, seed)
    return recalls(train(settings, only="retriever"))


def simulated_project(root: Path, sim: Simulator, impressions: int, seed: int) -> Settings:
    """With the simulator's features, and the count of an ad's recent clicks that `init` writes."""
    settings = make_project(root, sim, impressions, {"training.seed": seed})
    with settings.path("features.py").open("a") as file:
        file.write(_AS_INIT_WRITES)
    return settings


def recalls(report: Report) -> dict[str, float]:
    figures = {"clicks": report.retrieval.clicks, "new_ads_clicks": report.new_ads.retrieval.clicks}
    for name, scores in {"": report, "trending_": report.trending, "popularity_": report.popularity}.items():
        figures[f"{name}recall200"] = scores.retrieval.recall["200"]
        figures[f"{name}new_ads_recall200"] = scores.new_ads.retrieval.recall.get("200", 0)
    return figures
