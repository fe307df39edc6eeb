"""Other vectors than the simulator's, as files: random ones, and those of models trained on public data."""

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from adloom.models.interface import Model, Requests
from adloom.offline.training import train
from adloom.offline.training.evaluation import graphs_of, workspace
from adloom.offline.training.labels import Labels, Split
from adloom.offline.training.rows import feature_rows
from adloom.operators.tables.catalog import Catalog
from adloom.schemas.rows import ArrowRows
from adloom.schemas.settings import Settings, load_settings
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore
from benchmarks.harness import note
from benchmarks.quality import data

PUBLIC = {"kuairand": data.kuairand, "beauty": data.beauty}
_DEFAULTS = {"training.retriever.dim": 64, "training.ranker.epochs": 1}


def random_vectors(file: Path, ads: int, requests: int, dim: int, experts: int) -> Path:
    """Every direction is as likely as any other, and the biases are equal."""
    random = np.random.default_rng(0)
    np.savez(
        file,
        vectors=random.standard_normal((ads, dim), np.float32) / np.float32(np.sqrt(dim)),
        biases=np.zeros(ads, np.float32),
        weights=random.standard_normal((requests, 2 * experts, dim), np.float32),
        offsets=np.zeros((requests, 2 * experts), np.float32),
    )
    return file


def trained_vectors(name: str, folder: Path, requests: int) -> Path:
    """A public set's items, and the queries of some held-out rows, under a retriever of the default width."""
    file = folder / f"{name}-{requests}.npz"
    if not file.exists():
        note(f"training a model on {name}, once")
        with TemporaryDirectory(dir=folder) as root:
            PUBLIC[name](Path(root), data.data_folder())
            settings = load_settings(root, _DEFAULTS)
            _save(settings, ModelStore(Storage(settings)).load(train(settings).version), requests, file)
    return file


def _save(settings: Settings, model: Model, requests: int, file: Path) -> None:
    graphs = graphs_of([model])
    with workspace() as scratch, closing(Labels(settings, scratch)) as labels:
        held_out = feature_rows(settings, labels, graphs, scratch, Split.TEST).tables(Split.TEST, graphs)
        rows, ads = pa.concat_tables(held_out), labels.ads()
    catalog = Catalog(settings.attributes)
    catalog.apply(ads.select([name for name in ads.column_names if name in catalog.schema.names]))
    rows = rows.take(np.linspace(0, len(rows) - 1, requests).astype(int))
    weights, offsets = zip(*model.queries(Requests(ArrowRows(rows), catalog.describe)), strict=True)
    vectors, biases = model.embed_ads(ads)
    np.savez(file, vectors=vectors, biases=biases, weights=weights, offsets=offsets)
