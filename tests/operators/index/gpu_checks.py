"""Checks of the Triton path, each run in its own process: the interpreter is chosen at import."""

import os
import random
import sys

import numpy as np
import pyarrow as pa
import torch
import triton
from triton.backends.compiler import GPUTarget

from adloom.operators.index import AdIndex, Search, ad_index, gpu, gpu_kernels, reference, rules
from adloom.operators.index.layout import TILE
from adloom.operators.tables.catalog import Catalog
from adloom.schemas.attributes import Attributes
from adloom.schemas.settings.retrieval import RetrievalSettings
from adloom.schemas.tables import ad_schema
from tests.operators.index import cases

# The interpreter works on host tensors. Any name but "cpu" makes the index take its Triton path.
DEVICE = "cpu:0" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


def top_k_equals_the_reference():
    assert gpu.matches_reference(DEVICE)
    gpu._FIRST_ROUND, gpu._GROWTH = 512, 3  # several rounds on few ads
    rng = random.Random(0)
    shapes = [(1, 1, 1, 1), (TILE, 64, 4, 3000), (TILE + 1, 7, 2, 5), (900, 130, 5, 300), (TILE, 64, 1, 1)]
    for seed, (count, dim, experts, looks) in enumerate(shapes):
        shares = [1, *rng.choices([0, 0.01, 0.3, 1], k=8 if experts == 1 else rng.randrange(4))]
        k = rng.choices([0, 1, 20, 200, *([5000] if seed % 2 else [])], k=len(shares))
        ads, queries, masks = cases.random_scan(seed, count, dim, experts, shares, looks)
        placed = [torch.tensor(column, device=DEVICE) for column in ads]
        words = torch.tensor(masks.view(np.int32), device=DEVICE)
        spare = 64 if seed == 2 else None  # overflows, and so scans again
        cases.assert_same(
            gpu.top_k(placed, queries, words, k, spare), reference.top_k(ads, queries, masks, k)
        )


def the_index_follows_edits_and_models():
    ad_index.resolve_device = lambda wanted: wanted
    rules._SLACK = 0
    catalog, model = Catalog(cases.ATTRIBUTES), cases.HashModel(experts=1)
    index = AdIndex(catalog, RetrievalSettings(), model, DEVICE)
    assert index.kernel == "triton"
    index.warm()
    cases.check_eligibility_under_edits(random.Random(0), catalog, index, rounds=6, most_requests=3)
    assert index._eligibility.targeting.rules.compactions

    index.update(catalog.apply(cases.ads_table([{"ad_id": str(i), "ad__look": i % 99} for i in range(TILE)])))
    model = cases.HashModel("two")
    index.set_model(model)
    on_cpu = AdIndex(catalog, RetrievalSettings(), model)
    for each in (index, on_cpu):
        each.set_bias(catalog.lookup(["7"]), np.array([50.0]))
    searches = [Search(cases.random_query(np.random.default_rng(0), 2, 8), 1_767_268_800_000, 200)]
    cases.assert_same(index.search(searches), on_cpu.search(searches))


def a_query_finds_what_it_does_on_the_cpu():
    ad_index.resolve_device = lambda wanted: wanted
    attributes = Attributes(ad={"look": "int", "title": "text"})
    catalog, titles = Catalog(attributes), ["red wool hat", "red hat", "wool", None]
    ads = [{"ad_id": str(i), "ad__look": i % 9, "ad__title": titles[i % 4]} for i in range(100)]
    catalog.apply(pa.Table.from_pylist(ads, ad_schema(attributes)))
    query = cases.random_query(np.random.default_rng(0), 2, 8)
    searches = [Search(query, 0, 30, words=words) for words in (["red", "wool", "hat"], ["none"], [])]
    indexes = (AdIndex(catalog, RetrievalSettings(), cases.HashModel(), each) for each in (DEVICE, "cpu"))
    cases.assert_same(*(index.search(searches) for index in indexes))


def the_kernels_compile():
    _, queries, _ = cases.random_scan(0, 1, 64, 4, [1], 1)
    scan = "*i8 *fp32 *fp32 *i64 *i8 *fp32 *fp32 *i32 *i64 *fp32 *i64 *i64 *i32 i32 i32 i32 i32"
    for capability in (80, 90):
        build(gpu_kernels.judge, "*i32 *i32 *u8 *u8 *u8 i32 i32", {"BLOCK": gpu.RULES_AT_ONCE}, capability)
        build(
            gpu_kernels.admit,
            "*i32 *i32 *u8 *i32",
            {"WORDS": gpu.WORDS_AT_ONCE},
            capability,
        )
        ptx = build(gpu_kernels.scan, scan, gpu.kernel_shape(queries), capability)
        assert any("mma" in line and ".s8.s8" in line for line in ptx.splitlines())
        assert "fma.rn.f32" not in ptx and ".ftz" not in ptx and "div.rn.f32" in ptx


def build(kernel, types, constants, capability):
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(types.split()) if name[0] == "*"}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), gpu_kernels.OPTIONS)
    assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
    return compiled.asm["ptx"]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
