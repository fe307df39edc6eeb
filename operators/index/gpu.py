"""Search on a GPU. The ads, the open ones' bitmap and the compiled rules live there, updated in place."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import triton
from torch import Tensor

from adloom.models.interface import ExpertQuery
from adloom.operators.index import gpu_kernels, reference
from adloom.operators.index.eligibility import Eligibility
from adloom.operators.index.embeddings import Embeddings
from adloom.operators.index.layout import TILE, Ads, Found, Queries, round_up, scattered, to_bitmap
from adloom.operators.index.quantize import quantize, quantize_queries
from adloom.operators.index.search import Among, Search

DeviceColumns = list[Tensor]

GROUP = 8  # requests that share a program, and the width of a tensor core's product
RULES_AT_ONCE = 256
WORDS_AT_ONCE = 32
_FIRST_ROUND = 16_384  # ads
_GROWTH = 16  # so a round appends about 15 k ads


class GpuScanner:
    """Reads every eligible ad. Nothing is clustered, so an ad's row is its slot."""

    kernel = "triton"
    skips = False

    def __init__(self, eligibility: Eligibility, device: str) -> None:
        self._eligibility, self._rules, self._device = eligibility, eligibility.targeting.rules, device
        self._open, self._open_version = self._send(eligibility.open.view(np.int32)), -1
        self._codes: DeviceColumns = []
        self._spans: DeviceColumns = []
        self._steps: DeviceColumns = []
        self._steps_sent, self._compactions = 0, -1

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in (self._open, *self._codes, *self._spans, *self._steps))

    def warm(self, dim: int, experts: int, skipping: bool) -> None:
        """Every search runs every kernel, so there is nothing more to compile."""

    def terms_written(self, slots: np.ndarray) -> None:
        codes = self._eligibility.targeting.codes
        self._codes = self._mirror([codes], slots, self._codes)
        rules, steps = np.unique(codes[slots]), self._rules.steps
        if self._compactions != self._rules.compactions:
            self._steps_sent, self._compactions = 0, self._rules.compactions
            rules = np.arange(len(self._rules.spans))
        appended = np.arange(self._steps_sent, len(steps.rules))
        self._spans = self._mirror([self._rules.spans], rules, self._spans)
        self._steps = self._mirror([steps.conditions, steps.links], appended, self._steps)
        self._steps_sent = len(steps.rules)

    def place(self, embeddings: Embeddings, slots: np.ndarray) -> None:
        embeddings.on_device = self._mirror(embeddings.ads, slots, embeddings.on_device or [])

    def search(self, embeddings: Embeddings, searches: Sequence[Search]) -> list[Found]:
        queries = quantize_queries([search.query for search in searches])
        return top_k(embeddings.on_device, queries, self._masks(searches), [search.k for search in searches])

    def search_among(self, embeddings: Embeddings, searches: Sequence[Among]) -> list[Found]:
        queries = quantize_queries([search.query for search in searches])
        masks = self._send(np.stack([search.bitmap for search in searches]).view(np.int32))
        return top_k(embeddings.on_device, queries, masks, [search.k for search in searches])

    def _masks(self, searches: Sequence[Search]) -> Tensor:
        eligibility = self._eligibility
        if self._open_version != eligibility.version:
            self._open, self._open_version = self._send(eligibility.open.view(np.int32)), eligibility.version
        masks = torch.empty((len(searches), len(self._open)), dtype=torch.int32, device=self._device)
        for search, verdicts, mask in zip(searches, self._verdicts(searches), masks, strict=True):
            gpu_kernels.admit[(len(mask) // WORDS_AT_ONCE,)](
                self._open, *self._codes, verdicts, mask, WORDS_AT_ONCE
            )
            if (allowed := eligibility.allowed(search)) is not None:
                mask &= self._send(allowed.view(np.int32))
        return masks

    def _verdicts(self, searches: Sequence[Search]) -> Tensor:
        conditions, count = self._rules.conditions, len(self._rules.spans)
        met = [
            conditions.met_by(search.attributes) + r * conditions.size for r, search in enumerate(searches)
        ]
        truths = torch.zeros(len(searches) * conditions.size, dtype=torch.uint8, device=self._device)
        truths[self._send(np.concatenate(met))] = 1
        # Triton compiles again for a pointer of another alignment, so rows are kept aligned.
        count = round_up(count, 16)
        verdicts = torch.empty((len(searches), count), dtype=torch.uint8, device=self._device)
        gpu_kernels.judge[(triton.cdiv(count, RULES_AT_ONCE), len(searches))](
            *self._spans, *self._steps, truths, verdicts, count, conditions.size, RULES_AT_ONCE
        )
        return verdicts

    def _mirror(self, columns: Sequence[np.ndarray], rows: np.ndarray, held: DeviceColumns) -> DeviceColumns:
        """Copy some rows to the device, into columns that are a whole number of tiles long."""
        if not held or len(held[0]) < len(columns[0]):
            length = round_up(len(columns[0]) * 5 // 4 + 1, TILE)
            larger = [self._send(column[:0]).new_zeros((length, *column.shape[1:])) for column in columns]
            for new, old in zip(larger, held, strict=False):
                new[: len(old)] = old
            held = larger
        places = self._send(rows)
        for target, column in zip(held, columns, strict=True):
            target[places] = self._send(column[rows])
        return held

    def _send(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._device)


def top_k(
    ads: DeviceColumns, queries: Queries, masks: Tensor, k: Sequence[int], spare: int | None = None
) -> list[Found]:
    """Each request's best `k` ads among those in its bitmap.

    The ads are scanned once, in rounds of growing size. Each round appends only those that beat the k-th
    best of the rounds before it, so the host hears nothing until the end.
    """
    device, most = masks.device, max(*k, 1)
    spare = spare or max(_FIRST_ROUND, 2 * _GROWTH * most)
    shape = kernel_shape(queries)
    query = [torch.tensor(np.ascontiguousarray(part), device=device) for part in queries[:3]]
    order = _block_order(masks.shape[1] * 32 // shape["BLOCK"], device)
    kept = [
        torch.zeros((len(k), most + spare), dtype=t, device=device)
        for t in (torch.float32, torch.int64, torch.int64)
    ]
    kept[0].fill_(-torch.inf)
    counts = torch.zeros((len(k), 3), dtype=torch.int32, device=device)
    fullest = torch.zeros_like(counts[:, 0])
    start, stop = 0, _FIRST_ROUND // shape["BLOCK"]
    while start < len(order):
        blocks = order[start:stop]
        gpu_kernels.scan[(len(blocks) * triton.cdiv(len(k), GROUP),)](
            *ads, *query, masks, blocks, *kept, counts, len(k), masks.shape[1], most, most + spare,
            **shape, **gpu_kernels.OPTIONS,
        )  # fmt: skip
        _keep_best(kept, most)
        fullest = torch.maximum(fullest, counts[:, 0])
        counts[:, 0] = 0
        start, stop = stop, stop * _GROWTH
    if (needed := int(fullest.max())) > spare:  # the early rounds were no fair sample
        return top_k(ads, queries, masks, k, 2 * needed)
    scores, slots = kept[0][:, :most].cpu().numpy(), kept[2][:, :most].cpu().numpy()
    return [
        Found(slots[r, : min(k[r], eligible)], scores[r, : min(k[r], eligible)], eligible, gated, eligible)
        for r, (_, eligible, gated) in enumerate(counts.tolist())
    ]


def matches_reference(device: str) -> bool:
    """Whether a scan of random ads gives the reference's results, bit for bit."""
    random, dim, experts = np.random.default_rng(0), 64, 4
    biases = random.normal(size=TILE).astype(np.float32)
    ads = Ads(*quantize(random.normal(size=(TILE, dim))), biases, np.arange(TILE))
    weights = random.standard_normal((2 * experts, dim), np.float32)
    query = ExpertQuery(weights, weights[:, 0])
    queries, masks, k = quantize_queries([query]), to_bitmap(random.random((1, TILE)) < 0.5), [200]
    *columns, words = (torch.tensor(each, device=device) for each in (*ads, masks.view(np.int32)))
    (found,), (expected,) = top_k(columns, queries, words, k), reference.top_k(ads, queries, masks, k)
    return np.array_equal(found.slots, expected.slots) and np.array_equal(found.scores, expected.scores)


def kernel_shape(queries: Queries) -> dict[str, int]:
    """The scan's compile-time constants."""
    _, _, padded, dim = queries.codes.shape
    wide = triton.next_power_of_2(dim)
    block = max(32, 16_384 // wide)
    return {
        "DIM": dim,
        "WIDE": wide,
        "EXPERTS": queries.experts,
        "PADDED": padded,
        "BLOCK": block,
        "GROUP": GROUP,
    }


@lru_cache(maxsize=4)
def _block_order(blocks: int, device: torch.device) -> Tensor:
    return torch.tensor(scattered(blocks), device=device)


def _keep_best(kept: DeviceColumns, k: int) -> None:
    scores, ties, _ = kept
    by_tie = ties.argsort(dim=1)
    best = by_tie.gather(1, scores.gather(1, by_tie).argsort(dim=1, descending=True, stable=True)[:, :k])
    for column in kept:
        column[:, :k] = column.gather(1, best)
    scores[:, k:] = -torch.inf
