"""Search on the CPU: lays a batch out for one kernel, scans in threads and merges what they kept."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import cast

import numpy as np

from adloom.kernels.intrinsics import lowest_bit, popcount
from adloom.kernels.jit import compiled
from adloom.models.interface import ExpertQuery, Retriever
from adloom.operators.index.bitmaps import set_bit, spread
from adloom.operators.index.bounds import RUNS
from adloom.operators.index.dots import KERNELS, supported_kernels
from adloom.operators.index.eligibility import Eligibility
from adloom.operators.index.embeddings import Embeddings
from adloom.operators.index.judging import EVERYONE
from adloom.operators.index.layout import GROUP, TILE, WORD, Ads, Found, Queries, round_up, scattered
from adloom.operators.index.leaders import ELIGIBLE, GATED, Leaders, finish, merge
from adloom.operators.index.placement import Placement
from adloom.operators.index.quantize import quantize_queries
from adloom.operators.index.scan import LIST, PackedQueries, Scratch, scan
from adloom.operators.index.search import Among, Search
from adloom.operators.index.skipping import Route, plan_route, skipping_scan
from adloom.operators.index.threads import Threads
from adloom.operators.tables.columns import aligned_zeros, grown
from adloom.operators.tasks import run_now
from adloom.schemas.errors import AdloomError

# Relative costs. A shared pass streams through memory once for its whole batch, while skipping jumps about.
_PICKED, _BOUNDED, _SHARED = 1.4, 2.0, 0.16  # an ad read alone, a block's bound, an ad of a shared pass
_FEW = 1 / 32  # of the ads
_RECENT = 0.1  # the weight of the last request in the running means
_REST = 64  # plain passes between two tries at skipping, while it does not pay
_TILES_PER_PART = 8  # skipping leaves less to share among threads
_AS_ROWS = np.zeros(0, np.int32)  # the slots of ads that were never moved


def choose_kernel(wanted: str) -> str:
    supported = supported_kernels()
    if wanted == "auto":
        return supported[0]
    if wanted not in supported:
        raise AdloomError(
            f"retrieval.kernel is {wanted!r}, which this CPU cannot run; use auto or {', '.join(supported)}."
        )
    return wanted


class CpuScanner:
    """Skips blocks while that has lately cost less than the plain scan. Both find the same ads."""

    def __init__(self, eligibility: Eligibility, kernel: str, threads: Threads) -> None:
        self.kernel = choose_kernel(kernel)
        self._eligibility, self._threads = eligibility, threads
        self._buffer = np.zeros(0, np.uint64)
        # Running means for a request that skips: what that costs, and what picking its eligible ads would.
        self._skipping = self._picking = 0.0
        self._plain_passes = 0

    @property
    def nbytes(self) -> int:
        return self._buffer.nbytes

    def warm(self, dim: int, experts: int, skipping: bool) -> None:
        if skipping:
            _warm_skipping(dim, experts, self.kernel)

    def terms_written(self, slots: np.ndarray) -> None:
        """The kernels read the placement, which is kept up already."""

    def place(self, embeddings: Embeddings, slots: np.ndarray) -> None:
        """The kernels read the ads where they are."""

    rebias = place

    def search(self, embeddings: Embeddings, searches: Sequence[Search]) -> list[Found]:
        ads, placement, targeting = embeddings.ads, embeddings.placement, self._eligibility.targeting
        queries, k = quantize_queries([each.query for each in searches]), [each.k for each in searches]
        verdicts = targeting.verdicts(searches)
        skipping = embeddings.clustered and self._pays(len(searches), len(ads.ties))
        masks, counts = self._masks(placement, searches, verdicts, shared=skipping)
        if skipping:
            found = skipping_top_k(
                ads, placement, queries, masks, verdicts, counts, k, self.kernel, self._threads
            )
            self._weigh(found)
            return found
        self._plain_passes += 1
        for group in range(len(verdicts) if targeting.in_use else 0):
            own = masks[group * GROUP : (group + 1) * GROUP]
            spread(placement.rules, verdicts[group], own, self._threads, within=True)
        return top_k(ads, queries, masks, k, self.kernel, self._threads, placement.slots)

    def search_among(self, embeddings: Embeddings, searches: Sequence[Among]) -> list[Found]:
        """A search of few ads picks them out, since bounding the blocks would cost more."""
        many = len(embeddings.ads.ties) * _FEW if embeddings.clustered else np.inf
        found: dict[int, Found] = {}
        for skipping in (False, True):
            if own := [r for r, search in enumerate(searches) if (search.size > many) == skipping]:
                found |= dict(
                    zip(own, self._among(embeddings, [searches[r] for r in own], skipping), strict=True)
                )
        return [found[r] for r in range(len(searches))]

    def _among(self, embeddings: Embeddings, searches: Sequence[Among], skipping: bool) -> list[Found]:
        ads, placement, how = embeddings.ads, embeddings.placement, (self.kernel, self._threads)
        queries, k = quantize_queries([each.query for each in searches]), [each.k for each in searches]
        masks = np.zeros((len(searches), len(placement.open)), np.uint64)
        for search, mask in zip(searches, masks, strict=True):
            _to_rows(search.bitmap, placement.rows, mask)
        if not skipping:
            return top_k(ads, queries, masks, k, *how, placement.slots)
        groups, rules = -(-len(searches) // GROUP), len(self._eligibility.targeting.rules.spans)
        verdicts, sizes = np.full((groups, rules), EVERYONE, np.uint8), [each.size for each in searches]
        return skipping_top_k(ads, placement, queries, masks, verdicts, sizes, k, *how)

    def _masks(
        self, placement: Placement, searches: Sequence[Search], verdicts: np.ndarray, shared: bool
    ) -> tuple[np.ndarray, list[int]]:
        """Each search's rows but for targeting, in a buffer that is reused, and how many are eligible.

        If they may be `shared` and no search has a filter of its own, there is one for all.
        """
        eligibility = self._eligibility
        counts: list[int] = eligibility.counts(verdicts, len(searches)).tolist()
        masks = None if shared else self._copies(placement.open, len(searches))
        for r, search in enumerate(searches):
            if (allowed := eligibility.allowed(search)) is not None:
                masks = self._copies(placement.open, len(searches)) if masks is None else masks
                by_slot = allowed, eligibility.open, eligibility.targeting.codes
                counts[r] = _narrow(
                    *by_slot, verdicts[r // GROUP], r % GROUP, placement.rows, masks[r], counts[r]
                )
        return placement.open[None] if masks is None else masks, counts

    def _copies(self, bitmap: np.ndarray, count: int) -> np.ndarray:
        self._buffer = grown(self._buffer, count * len(bitmap))
        copies = self._buffer[: count * len(bitmap)].reshape(count, -1)
        copies[:] = bitmap
        return copies

    def _pays(self, requests: int, rows: int) -> bool:
        plain = min(self._picking, rows * max(1 / requests, _SHARED))
        return self._skipping <= plain or self._plain_passes >= _REST

    def _weigh(self, found: Sequence[Found]) -> None:
        self._plain_passes = 0
        for each in found:
            self._skipping += _RECENT * (_PICKED * each.read + _BOUNDED * each.bounded - self._skipping)
            self._picking += _RECENT * (_PICKED * each.eligible - self._picking)


def top_k(
    ads: Ads,
    queries: Queries,
    masks: np.ndarray,
    k: Sequence[int],
    kernel: str,
    threads: Threads,
    slots: np.ndarray = _AS_ROWS,
) -> list[Found]:
    """Each request's best `k` ads among those in its bitmap, which covers whole tiles of rows."""
    requests, order = _packed(queries, masks, k, kernel), scattered(masks.shape[1] * WORD // TILE)
    leaders = _in_threads(
        lambda taken, leaders, scratch: scan(ads, requests, order, taken, leaders, scratch),
        len(order), requests, k, kernel, threads,
    )  # fmt: skip
    return _best(leaders, requests, leaders.counts[:, ELIGIBLE].tolist(), k, slots)


def skipping_top_k(
    ads: Ads,
    placement: Placement,
    queries: Queries,
    masks: np.ndarray,
    verdicts: np.ndarray,
    eligible: Sequence[int],
    k: Sequence[int],
    kernel: str,
    threads: Threads,
) -> list[Found]:
    """The same among the `eligible` ads that are in a request's bitmap and whose rule has its verdict."""
    requests = _packed(queries, masks, k, kernel)
    route = Route.empty(len(k), queries.codes.shape[2], len(placement.sections.radii))
    plan_route(
        placement.sections, placement.metric, queries.codes, requests, route, _scratch_for(requests, kernel)
    )
    leaders = _in_threads(
        lambda _, *room: skipping_scan(ads, placement, requests, verdicts, route, *room),
        len(ads.ties) // TILE // _TILES_PER_PART, requests, k, kernel, threads,
    )  # fmt: skip
    return _best(leaders, requests, eligible, k, placement.slots)


def _warm_skipping(dim: int, experts: int, kernel: str) -> None:
    """Cluster and search a few empty rows."""
    empty = Embeddings(cast(Retriever, SimpleNamespace(dim=dim)))
    empty.reserve(TILE)
    run_now(empty.cluster(WORD))
    query = ExpertQuery(np.zeros((2 * experts, dim), np.float32), np.zeros(2 * experts, np.float32))
    case = quantize_queries([query]), empty.placement.open[None], np.zeros((1, 1), np.uint8), [0], [1]
    skipping_top_k(empty.ads, empty.placement, *case, kernel, Threads(1))


def _packed(queries: Queries, masks: np.ndarray, k: Sequence[int], kernel: str) -> PackedQueries:
    spec = KERNELS[kernel]
    starts = np.empty(queries.scales.size, np.int32)
    _row_sums(queries.codes.reshape(len(starts), -1), -spec.offset, starts)
    weights, scales, offsets = spec.arrange(queries.codes), queries.scales.ravel(), queries.offsets.ravel()
    sizes = np.array([max(each, 1) for each in k], np.int64)
    return PackedQueries(weights, starts, scales, offsets, queries.experts, masks, sizes)


def _in_threads(
    scanning: Callable[[np.ndarray, Leaders, Scratch], None],
    parts: int,
    requests: PackedQueries,
    k: Sequence[int],
    kernel: str,
    threads: Threads,
) -> Leaders:
    """What all the threads kept."""
    kept: list[Leaders] = []

    def work(taken: np.ndarray) -> None:
        kept.append(leaders := Leaders.empty(len(k), max(*k, 1)))
        scanning(taken, leaders, _scratch_for(requests, kernel))

    threads.run(parts, work)
    for other in kept[1:]:
        merge(kept[0], other, requests.k)
    return kept[0]


def _best(
    leaders: Leaders, requests: PackedQueries, eligible: Sequence[int], k: Sequence[int], slots: np.ndarray
) -> list[Found]:
    finish(leaders, requests.k, slots)
    return [
        Found(leaders.rows[r, :size], leaders.scores[r, :size], eligible[r], *work[GATED:])
        for r, (size, work) in enumerate(zip(map(min, k, eligible), leaders.counts.tolist(), strict=True))
    ]


def _scratch_for(requests: PackedQueries, kernel: str) -> Scratch:
    count, _, padded, dim = requests.weights.shape
    return _scratch(threading.get_ident(), round_up(count, WORD), padded, dim, kernel)


@lru_cache(maxsize=256)
def _scratch(thread: int, requests: int, padded: int, dim: int, kernel: str) -> Scratch:
    """A thread's working memory. It is kept, since making it takes as long as scanning 50,000 ads."""
    return Scratch(
        block=aligned_zeros((WORD * dim,), KERNELS[kernel].block_dtype),
        scales=aligned_zeros((WORD,), np.float32),
        biases=aligned_zeros((WORD,), np.float32),
        values=aligned_zeros((2 * padded * WORD,), np.float32),
        places=np.arange(3 * LIST, dtype=np.uint32),
        alive=np.zeros((requests, TILE // WORD), np.uint64),
        counts=np.zeros(requests, np.int64),
        group=np.zeros(requests, np.int64),
        least=aligned_zeros((padded * WORD,), np.float32),
        radii=aligned_zeros((WORD,), np.float32),
        bounds=aligned_zeros((WORD,), np.float32),
        runs=np.zeros(2 * RUNS + 1, np.int64),
        mean=np.zeros(dim, np.float32),
        waiting=np.zeros(1024, np.int64),
    )


@compiled
def _row_sums(codes: np.ndarray, factor: int, sums: np.ndarray) -> None:
    for row in range(len(sums)):
        total = 0
        for column in range(np.uint64(codes.shape[1])):
            total += codes[row, column]
        sums[row] = total * factor


@compiled
def _to_rows(slots: np.ndarray, rows: np.ndarray, mask: np.ndarray) -> None:
    for word in range(len(slots)):
        bits = slots[np.uint64(word)]
        while bits:
            set_bit(mask, rows[np.uint64(word * WORD + lowest_bit(bits))], True)
            bits &= bits - np.uint64(1)


@compiled
def _narrow(
    allowed: np.ndarray,
    open_: np.ndarray,
    rules: np.ndarray,
    verdicts: np.ndarray,
    bit: int,
    rows: np.ndarray,
    mask: np.ndarray,
    eligible: int,
) -> int:
    """Take the slots that are not `allowed` out of a mask of rows, and return how many stay eligible.

    It visits the open ads that stay or those that go, whichever are fewer.
    """
    balance = 0
    for word in range(len(mask)):
        balance += 2 * popcount(open_[word] & allowed[word]) - popcount(open_[word])
    few_stay = balance < 0
    if few_stay:
        mask[:], eligible = 0, 0
    for word in range(len(mask)):
        bits = open_[word] & (allowed[word] if few_stay else ~allowed[word])
        while bits:
            slot = word * WORD + lowest_bit(bits)
            bits &= bits - np.uint64(1)
            set_bit(mask, rows[slot], few_stay)
            if verdicts[rules[slot]] >> bit & 1:
                eligible += 1 if few_stay else -1
    return eligible
