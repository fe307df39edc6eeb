"""One side of `structure`, run by path with that side's `adloom`. Each line on stdin asks for a timing."""

import importlib
import sys
import time
from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from adloom.models.interface import ExpertQuery
from adloom.operators.index import AdIndex, Search
from adloom.schemas.attributes import Attributes
from adloom.schemas.settings.retrieval import RetrievalSettings

_CATALOGS = {"released": "adloom.operators.catalog", "current": "adloom.operators.tables.catalog"}


def indexed(side: str, vectors: np.ndarray, biases: np.ndarray, experts: int) -> AdIndex:
    def embed_ads(ads: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        numbers = ads["ad_id"].cast(pa.int64()).to_numpy()
        return vectors[numbers], biases[numbers]

    model = SimpleNamespace(dim=vectors.shape[1], experts=experts, mean_click_rate=0.02, embed_ads=embed_ads)
    model.retriever_key, model.live_terms = "vectors", ()
    model.encode_ads = lambda ads: np.zeros((len(ads), 0), np.int32)
    catalog = importlib.import_module(_CATALOGS[side]).Catalog(Attributes())
    catalog.apply(pa.table({"ad_id": pa.array(np.arange(len(vectors))).cast(pa.string())}))
    index = AdIndex(catalog, RetrievalSettings(threads=1), model)
    if side == "current":
        from adloom.operators.tasks import run_now

        while task := index.maintenance():
            run_now(task)
    index.warm()
    return index


def main(side: str, file: str, k: str) -> None:
    with np.load(file) as arrays:
        queries = list(map(ExpertQuery, arrays["weights"], arrays["offsets"]))
        index = indexed(side, arrays["vectors"], arrays["biases"], len(queries[0].offsets) // 2)
    searches = [Search(query, 0, int(k)) for query in queries]
    for _ in sys.stdin:
        began = time.process_time()
        for search in searches:
            index.search([search])
        print((time.process_time() - began) / len(searches), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
