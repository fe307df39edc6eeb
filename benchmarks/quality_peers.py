"""Gradient-boosted trees and DCN-V2 on the rows, features and split that adloom's ranker had.

Neither takes a list of variable length, so they get the first values of an ad's lists and no histories.
The validation rows stop each one early and pick the trees' shape; the test rows are scored once.
"""

import copy
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.preprocessing import QuantileTransformer
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.models.ranking import DCNv2

from adloom.models.inputs.fields import SIDES
from adloom.models.runtime.trained import TrainedModel
from adloom.models.training.metrics import RankingMetrics, log_loss, ranking_metrics
from adloom.offline.training.evaluation import graphs_of, workspace
from adloom.offline.training.labels import Labels, Split
from adloom.offline.training.rows import FeatureRows
from adloom.schemas.settings import Settings

_TREE_GRID = [
    {"learning_rate": 0.1, "max_leaf_nodes": 31, "min_samples_leaf": 20},
    {"learning_rate": 0.05, "max_leaf_nodes": 31, "min_samples_leaf": 200},
    {"learning_rate": 0.05, "max_leaf_nodes": 15, "min_samples_leaf": 200},
]
_MAX_CATEGORIES = 255  # scikit-learn's limit
_CHECK_STEPS, _PATIENCE = 50, 4


class Matrix(NamedTuple):
    ids: np.ndarray
    numbers: np.ndarray
    clicked: np.ndarray


def matrices(settings: Settings, model: TrainedModel) -> list[Matrix]:
    """The train, validation and test rows."""
    graphs = graphs_of([model])
    with workspace() as folder, closing(Labels(settings, folder)) as labels:
        rows = FeatureRows(settings, labels, graphs, folder)
        tables = [pa.concat_tables(rows.tables(part, graphs)) for part in Split]
    found = []
    for table in tables:
        sides = [model.encoder.encode(table, side) for side in SIDES]
        ids, numbers = (torch.cat([getattr(s, part) for s in sides], 1).cpu() for part in ("ids", "numbers"))
        found.append(Matrix(ids.numpy(), numbers.numpy(), table["clicked"].to_numpy()))
    return found


def boosted_trees(parts: list[Matrix], seed: int) -> RankingMetrics:
    train, validation, test = parts
    few = [i for i, column in enumerate(train.ids.T) if 1 < len(np.unique(column)) <= _MAX_CATEGORIES]
    x_train, x_validation, x_test = (np.hstack([part.ids[:, few], part.numbers]) for part in parts)
    fitted = [
        HistGradientBoostingClassifier(
            max_iter=1000,
            max_features=0.5,
            early_stopping=True,
            n_iter_no_change=20,
            categorical_features=list(range(len(few))),
            random_state=seed,
            **options,
        ).fit(x_train, train.clicked, X_val=x_validation, y_val=validation.clicked)
        for options in _TREE_GRID
    ]
    best = min(
        fitted, key=lambda trees: log_loss(trees.predict_proba(x_validation)[:, 1], validation.clicked)
    )
    return ranking_metrics(best.predict_proba(x_test)[:, 1], test.clicked)


def dcn_v2(parts: list[Matrix], seed: int) -> RankingMetrics:
    torch.manual_seed(seed)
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
