"""The scan in plain torch. Every kernel must return exactly what this does."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from adloom.kernels.simd import EXP2_TERMS, LEAST_EXPONENT, LOG2_E
from adloom.operators.index.layout import Ads, Found, Queries, best_first, from_bitmap


def top_k(ads: Ads, queries: Queries, masks: np.ndarray, k: Sequence[int]) -> list[Found]:
    found = []
    for request, mask in enumerate(masks):
        slots = np.flatnonzero(from_bitmap(mask))
        scores = score(ads, slots, queries, request)[0].numpy()
        found.append(Found(*best_first(slots, scores, ads.ties[slots], k[request]), len(slots)))
    return found


def score(ads: Ads, slots: np.ndarray, queries: Queries, request: int) -> tuple[Tensor, Tensor, Tensor]:
    """The ads' scores [n], and their experts' logits and weights [E, n]."""
    codes, scales, biases, _ = (torch.from_numpy(column[slots]) for column in ads)
    rows, row_scales, offsets = (
        torch.from_numpy(part[request, :, : queries.experts]) for part in queries[:3]
    )
    products = (rows.double() @ codes.double().T).float()
    logits, gates = products * row_scales[..., None] * scales + offsets[..., None]
    weights = _exp(gates - gates.amax(0))
    total, mixed = torch.zeros_like(biases), torch.zeros_like(biases)
    for weight, logit in zip(weights, logits, strict=True):
        total, mixed = total + weight, mixed + weight * logit
    # Rounding could lift the mean above the best logit, which the kernels use as its bound.
    return torch.minimum(mixed / total, logits.amax(0)) + biases, logits, weights / total


def _exp(x: Tensor) -> Tensor:
    exponent = (x * LOG2_E).clamp(min=LEAST_EXPONENT)
    whole = exponent.round()
    result = torch.full_like(x, EXP2_TERMS[0])
    for term in EXP2_TERMS[1:]:
        result = result * (exponent - whole) + term
    return result * ((whole.int() + 127) << 23).view(torch.float32)
