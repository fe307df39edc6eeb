"""An index on a device that runs out of memory. No kernel is launched: the CPU gives every result."""

import weakref
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from adloom.operators.index import AdIndex, Search
from adloom.operators.index.device import INTERPRETED
from adloom.operators.index.layout import TILE
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tasks import run_now
from adloom.schemas.settings.retrieval import RetrievalSettings
from tests.needs import IN_CI
from tests.operators.index import cases

pytestmark = pytest.mark.skipif(not (find_spec("triton") or IN_CI), reason="Triton is not installed")

SEARCHES = [Search(cases.random_query(np.random.default_rng(seed), 2, 8), 0, 30) for seed in range(2)]


def ads(numbers):
    return cases.ads_table([{"ad_id": str(i), "ad__look": i % 99} for i in numbers])


@pytest.fixture
def catalog(monkeypatch):
    monkeypatch.setattr("adloom.operators.index.gpu.scanner.compile_kernels", lambda *_: None)
    catalog = Catalog(cases.ATTRIBUTES)
    catalog.apply(ads(range(500)))
    return catalog


def index_on(wanted, catalog):
    device = "cpu" if wanted == "cpu" else INTERPRETED
    return AdIndex(catalog, RetrievalSettings(), cases.HashModel(), device, fallback=wanted == "auto")


def fill_the_device(monkeypatch):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.Tensor, "new_zeros", refuse)


@pytest.mark.parametrize("cause", ["more ads", "another model", "a scan"])
def test_auto_goes_on_from_the_cpu_and_frees_the_device(catalog, monkeypatch, caplog, cause):
    index, plain = both = [index_on(device, catalog) for device in ("auto", "cpu")]
    waiting = [run_now(each.prepare(cases.HashModel("two"))) for each in both]
    held = [weakref.ref(each.on_device) for each in (index._live, waiting[0])]
    assert index.kernel == "triton"
    fill_the_device(monkeypatch)
    change = catalog.apply(ads(range(400, TILE + 50 if cause == "more ads" else 600)))
    for each in both:
        each.update(change)
        if cause == "another model":
            run_now(each.prepare(cases.HashModel("three")))
    assert (index.kernel == "triton") == (cause == "a scan")
    cases.assert_same(index.search(SEARCHES), plain.search(SEARCHES))
    for each, prepared in zip(both, waiting, strict=True):
        each.switch(prepared)
        run_now(each.cluster())
    cases.assert_same(index.search(SEARCHES), plain.search(SEARCHES))
    assert index.kernel == plain.kernel and [each() for each in held] == [None, None]
    assert caplog.text.count("the index outgrew the GPU: CUDA out of memory") == 1


def test_cuda_stops_with_the_reason(catalog, monkeypatch):
    index = index_on("cuda", catalog)
    fill_the_device(monkeypatch)
    with pytest.raises(torch.OutOfMemoryError):
        index.update(catalog.apply(ads(range(TILE + 50))))


def test_growth_gives_the_old_columns_back_to_the_device(catalog, monkeypatch):
    index = index_on("cuda", catalog)
    old, seen = weakref.ref(index._live.on_device.rows.codes), []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: seen.append(old()))
    for count in (600, TILE + 50):
        index.update(catalog.apply(ads(range(count))))
    assert seen == [None]
