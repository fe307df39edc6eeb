import torch

from adloom.models.training.spectral import DAMPING, recur_enough, spectral_embeddings


def histories(groups=4, size=10, rows=400):
    """Each history has 5 ads of one group, an empty place and an ad with no embedding."""
    random = torch.Generator().manual_seed(0)
    firsts = 1 + size * torch.randint(groups, (rows, 1), generator=random)
    ads = firsts + torch.randint(size, (rows, 5), generator=random)
    strays = torch.randint(1, groups * size + 1, (rows, 1), generator=random)
    return torch.cat([ads, strays, torch.tensor([[0, 99]]).expand(rows, 2)], 1).int()


def test_they_are_those_of_a_dense_decomposition():
    torch.manual_seed(0)
    seen = histories()
    counts = torch.nn.functional.one_hot(seen[:, :6].long(), 41).sum(1).float()
    scales = (counts.sum(0) + DAMPING).rsqrt()
    _, singular, vectors = torch.linalg.svd(counts * scales / 6**0.5, full_matrices=False)
    expected = (vectors.T * singular.square() * scales[:, None])[:, 1:4]
    expected /= (expected.square().mean(1) * counts.sum(0) / counts.sum()).sum().sqrt()
    found = spectral_embeddings(seen, 40, 3)
    torch.testing.assert_close(found @ found.T, expected @ expected.T, atol=0.05, rtol=0)


def test_too_few_ads_or_none_leave_zeros():
    assert not spectral_embeddings(torch.zeros(5, 3, dtype=torch.int32), 4, 16).any()
    assert not spectral_embeddings(torch.ones(5, 3, dtype=torch.int32), 1, 16).any()
    found = spectral_embeddings(torch.tensor([[1, 2], [2, 3], [1, 0]]), 3, 16)
    assert found.shape == (4, 16)
    assert found[1:, 0].any()
    assert not found[0].any()
    assert not found[:, 3:].any()


def test_ads_that_are_seldom_clicked_or_unknown_get_none():
    assert recur_enough(torch.arange(1000) % 50 + 1, 50)
    assert not recur_enough(torch.arange(1000) % 500 + 1, 500)
    assert not recur_enough(torch.arange(1000) % 60 + 1, 60)
    assert not recur_enough(torch.zeros(0, dtype=torch.int32), 20)
    assert not recur_enough(torch.arange(1000) % 50 + 1, 20)
    assert not recur_enough(torch.zeros(1000, dtype=torch.int32), 20)
