"""The index against the memory limit and the peers that read every ad, and under changes."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from adloom.operators.index import AdIndex, Search
from adloom.operators.index.cpu import top_k
from adloom.operators.index.dots import supported_kernels
from adloom.operators.index.layout import WORD, round_up
from adloom.operators.index.quantize import quantize_queries
from adloom.operators.index.threads import Threads
from adloom.operators.tables.catalog import Catalog
from benchmarks.harness import note, time_in_turns
from benchmarks.retrieval.peers import EagerTorch, Faiss, plain_reads, recall
from benchmarks.retrieval.workload import (
    REQUESTS,
    K,
    Workload,
    settle,
    simulator,
    with_a_rule_per_campaign,
    with_long_lists,
)

BATCH = 16
PEER_ROUNDS = 7
EDITS_AT_ONCE = 1000
LIST_LENGTH = 1000


def measure(folder: Path, ads: int, threads: int) -> tuple[dict[str, Any], dict[str, float]]:
    run = Run(ads, threads, folder)
    run.everything()
    return run.figures, run.ratios


class Run:
    def __init__(self, ads: int, threads: int, folder: Path) -> None:
        self.small, self.main, self.large = (round_up(size, WORD) for size in (ads // 4, ads, ads * 5 // 2))
        self.threads = threads
        self.work = Workload(folder, self.main, threads)
        self.searches = self.work.searches
        self.open_catalog, self.open = self.work.index()  # no ad has targeting
        self.targeted_catalog, self.targeted = self.work.index()  # every ad has
        self.figures: dict[str, Any] = {"ads": self.main, "threads": threads, "kernel": self.open.kernel}
        self.ratios: dict[str, float] = {}

    def everything(self) -> None:
        self._fill(self.small, "small_")
        self.scaling("small", one=self.open, filtered=self.targeted)
        self.with_many_rules()
        self._fill(self.main)
        self.against_memory()
        self.against_exhaustive_peers()
        self.against_float32()
        self.other_kernels()
        self.updates()
        del self.targeted_catalog, self.targeted
        self.work.fill(self.open_catalog, self.open, 0, self.large)
        settle(self.open)
        self.scaling("large", one=self.open)

    def against_memory(self) -> None:
        random = np.random.default_rng(0)
        own_masks = [replace(s, exclude=random.integers(self.main, size=1000)) for s in self.searches]
        seconds = self._beside_a_read(
            one=_asking(self.open, self.searches),
            batch=_asking(self.open, own_masks, BATCH),
            filtered=_asking(self.targeted, self.searches),
            filtered_batch=_asking(self.targeted, self.searches, BATCH),
        )
        found = [self.open.search([search])[0] for search in self.searches]
        scored = BATCH * statistics.mean(each.eligible for each in self.open.search(own_masks))
        share, catalog = self._eligible_share(), self.targeted_catalog
        self.figures |= _ms(seconds) | {
            "gate_share": statistics.mean(each.gated / each.eligible for each in found),
            "gate_share_most": max(each.gated / each.eligible for each in found),
            "eligible_share": share,
            "read_ads_per_s": self.main / seconds["read"],
            "one_ads_per_s": self.main / seconds["one"],
            "batch_ads_per_s": scored / seconds["batch"],
            "filtered_batch_eligible_ads_per_s": BATCH * share * self.main / seconds["filtered_batch"],
            "index_bytes_per_ad": self.targeted.nbytes / self.main,
            "catalog_bytes_per_ad": (catalog.nbytes - catalog.attribute_nbytes) / self.main,
            "attribute_bytes_per_ad": catalog.attribute_nbytes / self.main,
        }
        self.ratios |= {
            "of_memory_limit": seconds["read"] / seconds["one"],
            "batched_vs_read": self.figures["batch_ads_per_s"] / self.figures["read_ads_per_s"],
            "filtered_vs_unfiltered": seconds["one"] / seconds["filtered"],
        }

    def against_exhaustive_peers(self) -> None:
        note("timing FAISS and torch")
        vectors, exact = self.work.vectors, self._exact(self.main)
        flat, sq8 = Faiss(vectors, int8=False), Faiss(vectors, int8=True)
        plain, masked = self._peer_arguments()
        peers = {
            "flat": _cycling(flat.search, plain),
            "blas": _cycling(partial(flat.search, blas=True), plain),
            "faiss_sq8": _cycling(sq8.search, plain),
            "faiss_flat_filtered": _cycling(flat.search, masked),
            "faiss_sq8_filtered": _cycling(sq8.search, masked),
            "torch": _cycling(exact.search, plain),
        }
        seconds, leads = {}, {}
        for name, peer in peers.items():
            # One straight after the other, not in turns: OpenMP threads spin for a while when they are done.
            index = self.targeted if name.endswith("filtered") else self.open
            ours = time_in_turns({name: _asking(index, self.searches)}, REQUESTS)[name]
            seconds[name] = time_in_turns({name: peer}, PEER_ROUNDS)[name]
            leads[name] = seconds[name] / ours
        quicker = min(("flat", "blas"), key=seconds.__getitem__)
        seconds["faiss_flat"] = seconds[quicker]
        self.figures |= _ms({name: value for name, value in seconds.items() if name not in ("flat", "blas")})
        self.ratios |= {
            "vs_faiss_flat": leads[quicker],
            "vs_faiss_sq8": leads["faiss_sq8"],
            "vs_torch": leads["torch"],
            "filtered_vs_faiss_bitmap": min(leads["faiss_flat_filtered"], leads["faiss_sq8_filtered"]),
        }

    def against_float32(self) -> None:
        note("scoring in float32")
        exact, (_, masked) = self._exact(self.main), self._peer_arguments()
        truths = zip(*(exact.truths(*each) for each in masked), strict=True)
        for name, index, true in zip(
            ("recall", "recall_filtered"), (self.open, self.targeted), truths, strict=True
        ):
            self.ratios[name] = recall((found.slots for found in index.search(self.searches)), true)
        # The bid's term is not rounded, so recall is lower without it, as with `bid_weight = 0`.
        exact = EagerTorch(self.work.vectors, self.work.biases)
        bids = self.open.ads.biases[: self.main] - self.work.biases
        self.open.set_bias(np.arange(self.main), self.work.biases - bids)
        found = [each.slots for each in self.open.search(self.searches)]
        self.open.set_bias(np.arange(self.main), self.work.biases)
        self.ratios["recall_without_bids"] = recall(found, [exact.search(query) for query, _ in masked])

    def scaling(self, size: str, **indexes: AdIndex) -> None:
        seconds = self._beside_a_read(
            **{name: _asking(index, self.searches) for name, index in indexes.items()}
        )
        self.figures[f"{size}_ads"] = len(self.open)
        self.figures |= _ms({f"{size}_{name}": value for name, value in seconds.items()})
        self.ratios[f"{size}_of_memory_limit"] = seconds["read"] / seconds["one"]

    def other_kernels(self) -> None:
        """The plain scan alone, with each kernel that this CPU can run."""
        ads, threads = self.open.ads, Threads(self.threads)
        mask = self.open.eligible(self.searches[0])[None]
        arguments = [(ads, quantize_queries([search.query]), mask, [K]) for search in self.searches]
        scans = {
            f"scan_{kernel}": _cycling(partial(top_k, kernel=kernel, threads=threads), arguments)
            for kernel in supported_kernels()
        }
        self.figures |= _ms(time_in_turns(scans, REQUESTS))

    def updates(self) -> None:
        """Batches of changes, with a request answered after each. A request waits for a whole batch."""
        random, catalog, index = np.random.default_rng(1), self.targeted_catalog, self.targeted
        new = simulator(1.0).ads(self.large, self.large + 50 * EDITS_AT_ONCE)
        scattered = catalog.take(random.choice(self.main, len(new), replace=False))["ad_id"]
        edits = new.set_column(0, "ad_id", scattered)  # other attributes and targeting
        lists = with_long_lists(edits[: 5 * EDITS_AT_ONCE], LIST_LENGTH)
        ask = _asking(index, self.searches)
        for name, ads in {"updates": edits, "creations": new, "long_list_updates": lists}.items():
            waits, start = [], time.perf_counter()
            with self.work.embedding_afresh():
                for first in range(0, len(ads), EDITS_AT_ONCE):
                    before = time.perf_counter()
                    index.update(catalog.apply(ads.slice(first, EDITS_AT_ONCE)))
                    waits.append(time.perf_counter() - before)
                    ask()
            self.figures[f"{name}_per_s"] = len(ads) / (time.perf_counter() - start)
            self.figures |= _ms(
                {f"{name}_wait": statistics.median(waits), f"{name}_longest_wait": max(waits)}
            )

    def with_many_rules(self) -> None:
        catalog, index = self.work.index()
        self.work.fill(catalog, index, 1, self.small, with_a_rule_per_campaign)
        settle(index)
        seconds = time_in_turns({"small_many_rules": _asking(index, self.searches)}, REQUESTS)
        self.figures |= _ms(seconds) | {
            "small_many_rules": _distinct_rules(catalog),
            "small_many_rules_index_bytes_per_ad": index.nbytes / self.small,
        }

    def _fill(self, count: int, size: str = "") -> None:
        self.work.fill(self.open_catalog, self.open, 0, count)
        self.work.fill(self.targeted_catalog, self.targeted, 1, count)
        began = time.process_time()
        if steps := settle(self.open) + settle(self.targeted):
            self.figures[f"{size}clustering_s"] = (time.process_time() - began) / 2
            self.figures[f"{size}clustering_longest_step_ms"] = 1000 * max(steps)
        for name, index in (("", self.open), ("filtered_", self.targeted)):
            found = [index.search([search])[0] for search in self.searches]
            self.figures[f"{size}{name}share_read"] = statistics.mean(each.read for each in found) / count
        self.figures["rules"] = _distinct_rules(self.targeted_catalog)

    def _beside_a_read(self, **contenders: Callable[[], object]) -> dict[str, float]:
        note(f"timing {len(self.open):,} ads")
        reads = plain_reads(self.open.ads, len(self.open), self.threads)
        seconds = time_in_turns(reads | contenders, REQUESTS)
        return {"read": min(seconds[name] for name in reads)} | {name: seconds[name] for name in contenders}

    def _exact(self, count: int) -> EagerTorch:
        return EagerTorch(self.work.vectors[:count], self.open.ads.biases[:count])

    def _eligible_share(self) -> float:
        eligible = statistics.mean(found.eligible for found in self.targeted.search(self.searches))
        return eligible / len(self.targeted)

    def _peer_arguments(self) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
        """Each request's query alone, and with the ready-made bitmap of its eligible ads."""
        masked = [(search.query, self.targeted.eligible(search)) for search in self.searches]
        return [(query,) for query, _ in masked], masked


def _asking(index: AdIndex, searches: Sequence[Search], at_once: int = 1) -> Callable[[], object]:
    return _cycling(index.search, [(searches[i : i + at_once],) for i in range(0, len(searches), at_once)])


def _cycling(function: Callable[..., object], arguments: Sequence[tuple[Any, ...]]) -> Callable[[], object]:
    turns = cycle(arguments)
    return lambda: function(*next(turns))


def _ms(seconds: dict[str, float]) -> dict[str, float]:
    return {f"{name}_ms": 1000 * value for name, value in seconds.items()}


def _distinct_rules(catalog: Catalog) -> int:
    return catalog.texts("targeting").dictionary.size - 1
