"""Gradient-boosted trees and DCN-V2 on the rows, features and split that adloom's ranker had.

They get every id, the user's too, and summaries of the histories. The validation rows stop each one early
and pick the trees' settings; the test rows are scored once.
"""

import copy
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
import torch.nn.functional as F
from catboost import CatBoostClassifier
from lightgbm import Dataset, early_stopping
from lightgbm import train as boost
from sklearn.preprocessing import QuantileTransformer
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.models.ranking import DCNv2

from adloom.models.inputs.fields import SIDES, select
from adloom.models.runtime.trained import TrainedModel
from adloom.models.training.metrics import RankingMetrics, log_loss, ranking_metrics
from adloom.offline.training.evaluation import graphs_of, workspace
from adloom.offline.training.labels import Labels, Split
from adloom.offline.training.rows import feature_rows
from adloom.schemas.settings import Settings

_CHECK_STEPS, _PATIENCE = 50, 4

Predict = Callable[["Matrix"], np.ndarray]


class Matrix(NamedTuple):
    ids: np.ndarray  # the user's is last
    numbers: np.ndarray
    clicked: np.ndarray


def tables(settings: Settings, model: TrainedModel) -> list[pa.Table]:
    """The train, validation and test rows."""
    graphs = graphs_of([model])
    with workspace() as folder, closing(Labels(settings, folder)) as labels:
        rows = feature_rows(settings, labels, graphs, folder)
        return [pa.concat_tables(rows.tables(part, graphs)) for part in Split]


def matrix(table: pa.Table, model: TrainedModel) -> Matrix:
    """For each history: its length and newest ad, and how often and how lately it has each id of the ad."""
    encoder = model.encoder
    request, ad, _ = sides = [encoder.encode(table, side) for side in SIDES]
    lists = request.history.split([field.width for field in select(encoder.fields, "request", "history")], 1)
    summaries = []
    for own in lists:
        length = (own > 0).sum(1, keepdim=True)
        same = (encoder.known_ads[own.long()] == ad.ids[:, None]) & (ad.ids[:, None] > 0)
        lately = torch.where(same.any(1), same.byte().argmax(1), own.shape[1])
        summaries += [length, same.sum(1), same.sum(1) / length.clamp(min=1), lately]
    clicks, shown = lists
    was_clicked = (shown[:, :, None] == clicks[:, None]).any(2) & (shown > 0)
    summaries.append((was_clicked.cumsum(1) / (shown > 0).cumsum(1))[:, [0, 2, 4, 9, 19]])
    user = torch.tensor(table["user_id"].cast(pa.int32()).to_numpy())[:, None]
    ids = torch.cat([*(side.ids for side in sides), *(own[:, :1] for own in lists), user], 1)
    numbers = torch.cat([*(side.numbers for side in sides), *summaries], 1)
    return Matrix(ids.numpy(), numbers.numpy(), table["clicked"].to_numpy())


def lightgbm(parts: list[Matrix], seed: int, **options: Any) -> Predict:
    ids = list(range(parts[0].ids.shape[1]))
    known, held_out = (
        Dataset(np.hstack(part[:2]), part.clicked, categorical_feature=ids) for part in parts[:2]
    )
    fixed = {"objective": "binary", "learning_rate": 0.03, "feature_fraction": 0.4, "min_data_in_leaf": 200}
    fixed |= {"bagging_fraction": 0.8, "bagging_freq": 1, "num_threads": 1, "verbose": -1, "seed": seed}
    trees = boost(fixed | options, known, 3000, [held_out], callbacks=[early_stopping(40, verbose=False)])
    return lambda part: trees.predict(np.hstack(part[:2]), num_threads=1)


def catboost(parts: list[Matrix], seed: int, **options: Any) -> Predict:
    def frame(part: Matrix) -> pd.DataFrame:
        return pd.DataFrame(part.ids).add_prefix("id").join(pd.DataFrame(part.numbers).add_prefix("number"))

    fixed = {
        "iterations": 2000,
        "learning_rate": 0.06,
        "rsm": 0.5,
        "early_stopping_rounds": 50,
        "thread_count": 1,
    }
    fixed |= {"one_hot_max_size": 30, "max_ctr_complexity": 1, "verbose": 0, "allow_writing_files": False}
    trees = CatBoostClassifier(
        cat_features=list(range(parts[0].ids.shape[1])), random_seed=seed, **fixed | options
    )
    trees.fit(frame(parts[0]), parts[0].clicked, eval_set=(frame(parts[1]), parts[1].clicked))
    return lambda part: trees.predict_proba(frame(part), thread_count=1)[:, 1]


_GRIDS: dict[Callable[..., Predict], list[dict[str, Any]]] = {
    lightgbm: [
        {
            "num_leaves": leaves,
            "cat_l2": l2,
            "cat_smooth": 300,
            "min_data_per_group": 1000,
            "max_cat_threshold": 8,
        }
        for leaves in (15, 47)
        for l2 in (300, 3000)
    ],
    catboost: [{"depth": 6}, {"depth": 8, "l2_leaf_reg": 30}, {"depth": 6, "max_ctr_complexity": 2}],
}


def best_trees(fit: Callable[..., Predict], parts: list[Matrix], seed: int) -> RankingMetrics:
    """The first seed searches the grid, and later ones keep its choice."""
    _, validation, test = parts
    fitted = [(options, fit(parts, seed, **options)) for options in _GRIDS[fit]]
    options, predict = min(fitted, key=lambda each: log_loss(each[1](validation), validation.clicked))
    _GRIDS[fit] = [options]
    return ranking_metrics(predict(test), test.clicked)


def dcn_v2(parts: list[Matrix], seed: int) -> RankingMetrics:
    """Without the user's id, which it would overfit."""
    torch.manual_seed(seed)
    parts = [part._replace(ids=part.ids[:, :-1]) for part in parts]
    scale = QuantileTransformer(random_state=seed).fit(parts[0].numbers)
    train, validation, test = (
        {f"id{i}": torch.tensor(column) for i, column in enumerate(part.ids.T)}
        | {
            f"number{i}": torch.tensor(column)
            for i, column in enumerate(np.nan_to_num(4 * scale.transform(part.numbers) - 2).T)
        }
        for part in parts
    )
    size = int(max(part.ids.max() for part in parts)) + 1
    features = [
        SparseFeature(name, size, 8) if name.startswith("id") else DenseFeature(name) for name in train
    ]
    network = DCNv2(features, 2, {"dims": [256, 128], "dropout": 0.2}, use_low_rank_mixture=False)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, fused=True)
    clicked = torch.tensor(parts[0].clicked).float()

    @torch.no_grad()
    def predict(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> np.ndarray:
        return model.eval()(inputs).numpy()

    best, losses = network, []
    batches = (rows for _ in range(10) for rows in torch.randperm(len(clicked)).split(1024))
    for step, rows in enumerate(batches, 1):
        optimizer.zero_grad()
        F.binary_cross_entropy(
            network.train()({n: v[rows] for n, v in train.items()}), clicked[rows]
        ).backward()
        optimizer.step()
        if step % _CHECK_STEPS == 0:
            losses.append(log_loss(predict(network, validation), parts[1].clicked))
            if losses[-1] == min(losses):
                best = copy.deepcopy(network)
            elif min(losses[-_PATIENCE:]) > min(losses):
                break
    return ranking_metrics(predict(best, test), parts[2].clicked)
