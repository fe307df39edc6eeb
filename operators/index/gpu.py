"""Search on a GPU. The ads, their terms and the compiled rules live there and are updated in place."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import triton
from torch import Tensor

from adloom.operators.index import gpu_kernels
from adloom.operators.index.layout import TILE, Ads, Found, Queries, round_up, scattered
from adloom.operators.index.quantize import quantize_queries
from adloom.operators.index.rules import Rules
from adloom.operators.index.search import BlockedCampaigns, Search, SlotList, Terms, known
from adloom.operators.tables.columns import Dictionary

DeviceColumns = list[Tensor]

GROUP = 8  # requests that share a program, and the width of a tensor core's product
RULES_AT_ONCE = 256
WORDS_AT_ONCE = 32
_FIRST_ROUND = 16_384  # ads
_GROWTH = 16  # so a round appends about 15 k ads


class GpuScanner:
    kernel = "triton"

    def __init__(self, rules: Rules, campaigns: Dictionary, device: str) -> None:
        self._rules, self._device = rules, device
        self._blocked = BlockedCampaigns(campaigns)
        self._flags = self._send(self._blocked.flags.view(np.uint8))
        self._terms: DeviceColumns = []
        self._spans: DeviceColumns = []
        self._steps: DeviceColumns = []
        self._steps_sent, self._compactions = 0, -1

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in (self._flags, *self._terms, *self._spans, *self._steps))

    def warm(self, terms: Terms) -> None:
        """Every search runs every kernel, so there is nothing more to compile."""

    def terms_written(self, terms: Terms, slots: np.ndarray) -> None:
        self._terms = self._mirror(terms, slots, self._terms)
        self._blocked.recode(terms.campaigns[slots])
        self._flags = self._send(self._blocked.flags.view(np.uint8))
        rules, steps = np.unique(terms.rules[slots]), self._rules.steps
        if self._compactions != self._rules.compactions:
            self._steps_sent, self._compactions = 0, self._rules.compactions
            rules = np.arange(len(self._rules.spans))
        appended = np.arange(self._steps_sent, len(steps.rules))
        self._spans = self._mirror([self._rules.spans], rules, self._spans)
        self._steps = self._mirror([steps.conditions, steps.links], appended, self._steps)
        self._steps_sent = len(steps.rules)

    def place(self, ads: Ads, slots: np.ndarray, placed: DeviceColumns | None) -> DeviceColumns:
        return self._mirror(ads, slots, placed or [])

    def eligible(self, terms: Terms, search: Search) -> np.ndarray:
        return self._masks([search], terms)[0].cpu().numpy().view(np.uint64)

    def search(self, placed: DeviceColumns, terms: Terms, searches: Sequence[Search]) -> list[Found]:
        queries = quantize_queries([search.query for search in searches])
        return top_k(placed, queries, self._masks(searches, terms), [search.k for search in searches])

    def _masks(self, searches: Sequence[Search], terms: Terms) -> Tensor:
        words = len(terms.rules) // 32
        masks = torch.empty((len(searches), words), dtype=torch.int32, device=self._device)
        for search, verdicts, mask in zip(searches, self._verdicts(searches), masks, strict=True):
            if self._blocked.use(search.blocked_campaigns):
                self._flags = self._send(self._blocked.flags.view(np.uint8))
            gpu_kernels.admit[(words // WORDS_AT_ONCE,)](
                *self._terms, self._flags, verdicts, mask, search.now, WORDS_AT_ONCE
            )
            if search.candidates is not None:
                mask &= self._bitmap(search.candidates, words)
            if len(search.exclude):
                mask &= ~self._bitmap(search.exclude, words)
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

    def _bitmap(self, slots: SlotList, words: int) -> Tensor:
        word, bit = np.divmod(np.unique(known(slots, 32 * words)), 32)
        bitmap = torch.zeros(words, dtype=torch.int32, device=self._device)
        return bitmap.index_add_(0, self._send(word), self._send((1 << bit).astype(np.int32)))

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
        Found(slots[r, : min(k[r], eligible)], scores[r, : min(k[r], eligible)], eligible, gated)
        for r, (_, eligible, gated) in enumerate(counts.tolist())
    ]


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
