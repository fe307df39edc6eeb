"""A model trained on the simulator, real requests for it, and catalogues of millions of its ads."""

import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.models.interface import Model, Requests
from adloom.offline.features.point_in_time import features_at
from adloom.offline.simulator import ATTRIBUTES, Simulator, make_project
from adloom.offline.training import train
from adloom.operators.index import AdIndex, Search
from adloom.operators.tables.catalog import Catalog
from adloom.operators.variants import pinned_graphs
from adloom.schemas.attributes import CONTEXT_PREFIX
from adloom.schemas.rows import ArrowRows
from adloom.schemas.settings import Settings, load_settings
from adloom.schemas.settings.retrieval import RetrievalSettings
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore
from benchmarks.harness import note

K, DIM, EXPERTS = 200, 64, 4
IMPRESSIONS, REQUESTS = 200_000, 48
_BATCH = 1 << 17
_SOURCES = Path(__file__).parents[2]


def simulator(targeted: float) -> Simulator:
    """Ads past the first 5,000 are new to the model, which places them by their attributes."""
    return Simulator(users=5_000, ads=5_000, targeted=targeted)


def cache_folder() -> Path:
    """Where slow builds are kept. Editing the models or the simulator starts a new one."""
    patterns = (
        "models/**/*.py",
        "offline/simulator/*.py",
        "offline/training/*.py",
        "schemas/settings/training.py",
    )
    files = sorted(file for pattern in patterns for file in _SOURCES.glob(pattern))
    key = zlib.crc32(b"".join(file.read_bytes() for file in files))
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "adloom")
    return Path(os.environ.get("ADLOOM_CACHE_DIR") or default, f"retrieval-{key:08x}")


def trained_project(folder: Path) -> Settings:
    if not (folder / "project").exists():
        note(f"training a model on {IMPRESSIONS:,} simulated impressions, once, in {folder}")
        folder.mkdir(parents=True, exist_ok=True)
        overrides = {"training.retriever": {"dim": DIM, "experts": EXPERTS}, "training.ranker": {"epochs": 1}}
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            train(make_project(Path(scratch, "project"), simulator(0.6), IMPRESSIONS, overrides))
            shutil.move(Path(scratch, "project"), folder)
    return load_settings(folder / "project")


class Workload:
    def __init__(self, folder: Path, remembered: int, threads: int) -> None:
        settings = trained_project(folder)
        store = ModelStore(Storage(settings))
        self.model = store.load(store.versions()[-1])
        self.searches = _searches(settings, self.model, REQUESTS)
        self.vectors = np.zeros((remembered, DIM), np.float32)  # what the index quantizes, for its peers
        self.biases = np.zeros(remembered, np.float32)
        self._embedded, self._remembering = 0, True
        self._threads = threads

    def index(self) -> tuple[Catalog, AdIndex]:
        catalog = Catalog(ATTRIBUTES)
        settings = RetrievalSettings(threads=self._threads)
        return catalog, AdIndex(catalog, settings, _Remembered(self))  # type: ignore[arg-type]

    def fill(
        self,
        catalog: Catalog,
        index: AdIndex,
        targeted: float,
        count: int,
        edit: Callable[[pa.Table], pa.Table] = lambda ads: ads,
    ) -> None:
        """Grow a catalogue to `count` ads. Ad N is in slot N."""
        note(f"indexing {count:,} ads, {targeted:.0%} of them targeted")
        sim = simulator(targeted)
        for start in range(len(catalog), count, _BATCH):
            index.update(catalog.apply(edit(sim.ads(start, min(start + _BATCH, count)))))

    @contextmanager
    def embedding_afresh(self) -> Iterator[None]:
        self._remembering = False
        yield
        self._remembering = True

    def embed(self, ads: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """The catalogues hold the same ads but for their targeting, so each is embedded once."""
        numbers = pc.utf8_slice_codeunits(ads["ad_id"], len("ad-")).cast(pa.int64()).to_numpy()
        if not self._remembering or numbers[-1] >= len(self.vectors):
            return self.model.embed_ads(ads)
        if numbers[-1] >= self._embedded:
            self.vectors[numbers], self.biases[numbers] = self.model.embed_ads(ads)
            self._embedded = int(numbers[-1]) + 1
        return self.vectors[numbers], self.biases[numbers]


def settle(index: AdIndex) -> list[float]:
    """Do the work that a worker would in the background. Returns how long each step held the owner."""
    steps = []
    while task := index.maintenance():
        outcome = None
        with suppress(StopIteration):
            while True:
                began = time.thread_time()
                work = task.send(outcome)
                steps.append(time.thread_time() - began)
                outcome = work and work()
    return steps


def with_a_rule_per_campaign(ads: pa.Table) -> pa.Table:
    """A campaign's ads share a tree that also leaves out its own customers, so no two campaigns do."""
    shared = ads["targeting"].take(pc.index_in(ads["campaign_id"], ads["campaign_id"].combine_chunks()))
    exclusion = ',{"not":{"attribute":"segments","in":["customer-of-'
    targeting = pc.binary_join_element_wise('{"all":[', shared, exclusion, ads["campaign_id"], '"]}}]}', "")
    return ads.set_column(ads.schema.get_field_index("targeting"), "targeting", targeting)


def with_long_lists(ads: pa.Table, length: int) -> pa.Table:
    """Each ad targets its own list of postcodes."""
    random = np.random.default_rng(0)
    lists = (random.choice(100_000, length, replace=False).astype(str).tolist() for _ in range(len(ads)))
    trees = [json.dumps({"attribute": "segments", "in": values}, separators=(",", ":")) for values in lists]
    return ads.set_column(ads.schema.get_field_index("targeting"), "targeting", pa.array(trees))


class _Remembered:
    def __init__(self, workload: Workload) -> None:
        self._model, self.embed_ads = workload.model, workload.embed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _searches(settings: Settings, model: Model, count: int) -> list[Search]:
    """The users and contexts of the history's last events, with their features as of its end."""
    sim = simulator(0.6)
    events = sim.events(IMPRESSIONS)
    context = [field.name for field in ATTRIBUTES.context_fields()]
    rows = events.filter(pc.equal(events["type"], "impression"))[-count:].select(["user_id", *context])
    rows = rows.append_column("timestamp", pa.repeat(sim.end, count))
    graphs = [graph for graph in pinned_graphs(model) if not graph.per_candidate]
    (requests,) = features_at(settings, graphs, [rows])
    return [
        Search(
            model.queries(Requests(ArrowRows(requests.slice(row, 1))))[0],
            sim.end,
            K,
            {name.removeprefix(CONTEXT_PREFIX): value for name, value in attributes.items()},
        )
        for row, attributes in enumerate(rows.select(context).to_pylist())
    ]
