"""Spectral embeddings of ads, from which of them share a history. They need no gradient."""

import torch
from torch import Tensor

DAMPING = 20  # added to each ad's count, so that a rare ad stays near zero
_OVERSAMPLING = 8
_LEAST_CLICKS = 20


def recur_enough(clicked_b: Tensor, ads: int) -> bool:
    """Whether the typical click is of an ad that has many others. `clicked_b` has each click's ad.

    A history holds earlier rows' clicks. So the embedding of a seldom clicked ad gives away its own labels.
    """
    known = clicked_b[(clicked_b > 0) & (clicked_b <= ads)].long()
    return 2 * int((torch.bincount(known)[known] >= _LEAST_CLICKS).sum()) > len(clicked_b)


def spectral_embeddings(histories_bw: Tensor, ads: int, dim: int) -> Tensor:
    """[ads + 1, dim], with a root mean square of 1 over the ads as they occur, or zeros if none do.

    They are the leading singular vectors of the histories' normalised incidence matrix. Only the entries
    from 1 to `ads` count.
    """
    rows, places = ((histories_bw > 0) & (histories_bw <= ads)).nonzero(as_tuple=True)
    members, shape = histories_bw[rows, places].long(), (len(histories_bw), ads + 1)
    counts = torch.bincount(members, minlength=ads + 1)
    scales = (counts + DAMPING).rsqrt() * (counts > 0)
    values = torch.bincount(rows)[rows].rsqrt() * scales[members]
    incidence = torch.sparse_coo_tensor(torch.stack([rows, members]), values, shape, check_invariants=False)
    _, singular, vectors = torch.svd_lowrank(incidence.coalesce(), min(dim + _OVERSAMPLING, *shape), niter=4)
    # The first vector says only how often each ad occurs.
    found = (vectors * singular.square() * scales.unsqueeze(1))[:, 1 : dim + 1]
    embeddings = torch.nn.functional.pad(found, (0, dim - found.shape[1]))
    mean_square = (embeddings.square().mean(1) * counts).sum() / len(members)
    return (embeddings * mean_square.rsqrt()).nan_to_num(0, 0, 0)
