"""The scan alone, over ads that are made on the device."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adloom.models.interface import ExpertQuery
from adloom.operators.index import reference
from adloom.operators.index.gpu.mirrors import DeviceAds
from adloom.operators.index.gpu.scanner import no_ads
from adloom.operators.index.gpu.scans import Lane, scan
from adloom.operators.index.layout import BLOCK, TILE, Ads, Found, best_first
from adloom.operators.index.quantize import quantize_queries
from benchmarks.gpu.sections import Figures, Run, short

DIM, EXPERTS, K = 64, 4, 200
AD_BYTES = DIM + 8  # codes, scale and bias

_AT_ONCE = 2**21  # ads that are made at a time
_EAGER_SCORES = 2**24  # that eager torch holds at a time
_CLUSTER = 2048  # ads


def scans(run: Run, count: int) -> Figures:
    rate, (ads, rules) = _memory_rate(run), no_ads(DIM, count, run.device)
    fill(ads, 0, count)
    vectors, random = (
        ads.rows.codes[:count].float().mul_(ads.rows.scales[:count, None]),
        np.random.default_rng(0),
    )
    queries = [_query(random) for _ in range(256)]
    if run.is_timed:
        yield "memory_gb_per_s", rate / 1e9

    def search(batch: Sequence[ExpertQuery], skipping: bool) -> list[Found]:
        return list(scan(ads, rules, (EXPERTS, DIM), [Lane(each, K, {}) for each in batch], skipping))

    for size in run.batches:
        name, first = f"{short(count)}_{size}", queries[:size]
        batches = itertools.cycle([queries[at : at + size] for at in range(0, len(queries), size)])
        eager = partial(_eager, vectors, ads.rows.biases[:count], *_rounded(first, run.device))
        expected, eager_seconds = _exact(ads, first, eager(4 * K)), run.seconds(partial(eager, K))
        for skipping, label in ((False, name), (True, f"{name}_skipping")):
            ads.scans.clear()
            found = search(first, skipping)
            for own, (rows, scores) in zip(found, expected, strict=True):
                assert own.eligible == count, f"{label}: {own.eligible} ads were eligible"
                assert np.array_equal(own.slots, rows) and np.array_equal(own.scores, scores), (
                    f"{label} is wrong"
                )
            yield f"share_read_{label}", sum(each.read for each in found) / (size * count)
            yield f"share_gated_{label}", sum(each.gated for each in found) / (size * count)
            if run.is_timed:
                seconds = run.seconds(lambda: search(next(batches), skipping))  # noqa: B023
                on_device = run.seconds(next(iter(ads.scans.values())).recorded.replay, repeats=10)
                yield f"ads_per_s_{label}", count * size / seconds
                yield f"device_ms_{label}", 1000 * on_device
                yield f"ratios.memory_rate_share_{label}", count * AD_BYTES / seconds / rate
                yield f"ratios.device_memory_rate_share_{label}", count * AD_BYTES / on_device / rate
                yield f"ratios.vs_eager_{label}", eager_seconds / seconds
        if run.is_timed:
            yield f"eager_ads_per_s_{name}", count * size / eager_seconds


def fill(ads: DeviceAds, start: int, stop: int, bias: float = 0) -> None:
    """Open ads with no targeting, lying as a clustered index does. `start` is that of a block."""
    device, rows, blocks = ads.inverse.device, ads.rows, ads.blocks
    normal = partial(torch.randn, generator=torch.Generator(device.type).manual_seed(start), device=device)
    for first in range(start, stop, _AT_ONCE):
        count = min(_AT_ONCE, stop - first) // BLOCK
        own, balls = slice(first, first + count * BLOCK), slice(first // BLOCK, first // BLOCK + count)
        clusters = normal(-(-count * BLOCK // _CLUSTER), 1, DIM).repeat_interleave(_CLUSTER // BLOCK, 0)[
            :count
        ]
        vectors = F.normalize(clusters + 0.3 * normal(count, 1, DIM) + 0.2 * normal(count, BLOCK, DIM), dim=2)
        vectors = _round(vectors.flatten(0, 1), rows.codes[own], rows.scales[own]).view(vectors.shape)
        centres = _round(vectors.mean(1), blocks.codes[balls], blocks.scales[balls])
        blocks.radii[balls] = (vectors - centres.unsqueeze(1)).norm(dim=2).amax(1) * 1.001 + 1e-4
        biases = bias + normal(count, 1) + 0.1 * normal(count, BLOCK)
        rows.biases[own], blocks.biases[balls], blocks.opens[balls] = biases.flatten(), biases.amax(1), -1
        rows.ties[own] = torch.arange(own.start, own.stop, device=device) * 0x2545F4914F6CDD1D


def _round(vectors: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    scales[:] = vectors.abs().amax(1) / 127
    codes[:] = (vectors / scales[:, None]).round()
    return codes * scales[:, None]


def _query(random: np.random.Generator) -> ExpertQuery:
    """As the default model's are: logit rows of length 10, and gates that lean to the best logit."""
    logits, keys = random.normal(size=(2, EXPERTS, DIM)) / DIM**0.5
    weights = np.concatenate([10 * logits, keys + 5 * logits])
    return ExpertQuery(weights.astype(np.float32), random.normal(0, 0.3, 2 * EXPERTS).astype(np.float32))


def _rounded(queries: Sequence[ExpertQuery], device: str) -> list[Tensor]:
    codes, scales, offsets, _ = quantize_queries(queries)
    rows = (codes * scales[..., None]).reshape(-1, DIM), offsets.reshape(-1, 1)
    return [torch.tensor(each, device=device) for each in rows]


def _eager(vectors: Tensor, biases: Tensor, weights: Tensor, offsets: Tensor, k: int) -> np.ndarray:
    """The formula in float32, with no masks: each request's best rows."""
    step, best = _EAGER_SCORES * 2 * EXPERTS // len(weights), []
    for first in range(0, len(vectors), step):
        values = torch.addmm(offsets, weights, vectors[first : first + step].T)
        logits, gates = values.unflatten(0, (-1, 2, EXPERTS)).unbind(1)
        scores = (gates.softmax(1) * logits).sum(1) + biases[first : first + step]
        scores, rows = scores.topk(min(k, scores.shape[1]))
        best.append((scores, rows + first))
    scores, rows = (torch.cat(parts, 1) for parts in zip(*best, strict=True))
    return rows.gather(1, scores.topk(k).indices).cpu().numpy()


def _exact(
    ads: DeviceAds, queries: Sequence[ExpertQuery], likely: np.ndarray
) -> list[tuple[np.ndarray, ...]]:
    """The CPU's reference, among the rows that eager torch found."""
    best, rounded = [], quantize_queries(queries)
    for request, rows in enumerate(likely):
        own = Ads(*(column[torch.from_numpy(rows)].cpu().numpy() for column in ads.rows[:4]))
        scores = reference.score(own, np.arange(len(rows)), rounded, request)[0].numpy()
        best.append(best_first(rows, scores, own.ties, K))
    return best


def _memory_rate(run: Run) -> float:
    """Bytes a second: the quicker of a sum, and of a copy's reads and writes together."""
    source, target = torch.ones((2, 2**28 if run.is_timed else TILE), device=run.device)
    reading, copying = (
        run.seconds(source.sum, repeats=10),
        run.seconds(partial(target.copy_, source), repeats=10),
    )
    return source.nbytes / min(reading, copying / 2)
