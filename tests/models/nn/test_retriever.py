import numpy as np
import pyarrow as pa
import pytest
import torch

from adloom.models.inputs.encoder import Inputs
from adloom.models.inputs.fields import field_of
from adloom.models.nn.retriever import CONTEXT_RANK, RetrieverNetwork, score_all, score_pairs
from adloom.models.runtime.trained import ModelConfig, TrainedModel
from adloom.models.training.metrics import Calibration
from adloom.models.training.objectives import RetrievalObjective
from adloom.offline.training.warm_start import inherit
from adloom.schemas.settings.training import RetrieverSettings
from adloom.storage.model_files import packed, unpacked
from tests.models.asking import query, rank


@pytest.fixture
def retriever(encoder, shaken):
    return shaken(RetrieverNetwork(encoder, RetrieverSettings(dim=16)))


@pytest.fixture
def model(encoder, retriever):
    settings = retriever.settings.model_dump()
    config = ModelConfig(
        list(encoder.fields), [], encoder.ids, encoder.ads, settings, None, 0.1, Calibration(), None
    )
    return TrainedModel("v1", config, encoder, retriever, None)


@torch.no_grad()
def test_the_folded_query_scores_as_the_formula_does(rows, encoder, retriever, model):
    request, dim = rows.slice(2, 1), 16
    vectors, biases = map(torch.from_numpy, model.embed_ads(rows))
    towers = retriever._towers(encoder.encode(request, "request"))
    m, beta, s = retriever.context.linear(towers["cohort"])[0].split([dim, dim, CONTEXT_RANK])
    x = vectors @ (torch.diag(1 + m) + retriever.context.p @ torch.diag(s) @ retriever.context.q.T).T + beta
    outputs = [
        expert(towers[name]) for expert, name in zip(retriever.experts, model.expert_names, strict=True)
    ]
    u, k, r = map(torch.cat, zip(*outputs, strict=True))
    logits = x @ u.T / retriever.settings.temperature
    gates = x @ k.T / dim**0.5 + r + retriever.sharpness * logits
    expected = (gates.softmax(1) * logits).sum(1) + biases

    weights, offsets = map(torch.from_numpy, query(model, request))
    served_logits, served_gates = (vectors @ weights.T + offsets).chunk(2, 1)
    torch.testing.assert_close(
        (served_gates.softmax(1) * served_logits).sum(1) + biases, expected, atol=1e-4, rtol=0
    )
    trained = score_all(*retriever(encoder.encode(request, "request"), encoder.encode(rows, "ad")))
    torch.testing.assert_close(trained[0], expected, atol=1e-4, rtol=0)


def test_pairs_are_the_diagonal_of_all_scores(batch, retriever):
    outputs = retriever(Inputs.of(batch, "request"), Inputs.of(batch, "ad"))
    scores, shares = score_pairs(*outputs)
    torch.testing.assert_close(scores, score_all(*outputs).diagonal(), atol=1e-4, rtol=0)
    torch.testing.assert_close(shares.sum(1), torch.ones(len(shares)))


@pytest.mark.parametrize(
    ("experts", "names"),
    [
        (1, ["recent+interests+cohort+outside"]),
        (4, ["recent", "interests", "cohort", "outside"]),
        (5, ["recent", "interests", "cohort", "outside", "recent"]),
    ],
)
def test_every_tower_with_inputs_feeds_an_expert(encoder, experts, names):
    assert RetrieverNetwork(encoder, RetrieverSettings(experts=experts)).expert_names == names


def test_an_ads_vector_has_the_same_bits_in_any_batch(rows, model):
    vectors, biases = model.embed_ads(rows)
    order = np.random.default_rng(0).permutation(len(rows))
    for chosen in (order, order[:256], order[:7], order[:1], order[:0]):
        some_vectors, some_biases = model.embed_ads(rows.take(chosen))
        assert np.array_equal(some_vectors, vectors[chosen])
        assert np.array_equal(some_biases, biases[chosen])


def test_a_request_with_nothing_known_gets_finite_scores(rows, model):
    nobody = pa.table({"user_id": ["new"]})
    assert all(np.isfinite(part).all() for part in query(model, nobody))
    p_click, p_conversion = rank(model, nobody, rows)
    assert ((p_click > 0) & (p_click <= 1)).all()
    assert np.isnan(p_conversion).all()


def test_a_stored_model_gives_the_same_bits(rows, model):
    loaded = unpacked("v1", *packed(model), "cpu")
    assert np.array_equal(loaded.embed_ads(rows)[0], model.embed_ads(rows)[0])
    assert np.array_equal(query(loaded, rows[:1]).weights, query(model, rows[:1]).weights)


def test_log_q_makes_the_sampled_partition_unbiased(batch):
    weights = torch.cat([torch.zeros(1), torch.arange(1.0, 41) ** 2])
    objective = RetrievalObjective(batch, Inputs.of(batch, "ad"), weights, repeat_clicks=True)
    values, generator = torch.arange(41.0), torch.Generator().manual_seed(0)
    draws = (objective._draw(16, generator) for _ in range(2000))
    estimate = np.mean([(values[drawn] / log_q.exp()).sum() for drawn, log_q in draws])
    assert estimate == pytest.approx(values.sum().item(), rel=0.03)


def test_a_warm_start_keeps_each_ids_embedding_in_a_new_vocabulary(rows, builder, shaken):
    old_encoder, new_encoder = builder(rows.slice(0, 30)), builder(rows)
    old, new = (RetrieverNetwork(each, RetrieverSettings(history=1)) for each in (old_encoder, new_encoder))
    inherit(new, new_encoder, shaken(old), old_encoder)
    old_rows, new_rows = (
        each.encode(rows.slice(0, 30), "ad").ids[:, 0] for each in (old_encoder, new_encoder)
    )
    assert not torch.equal(old_rows, new_rows)
    assert torch.equal(new.table[new_rows], old.table[old_rows])
    assert torch.equal(new.context.p, old.context.p)


def test_each_historys_newest_ad_counts_alike_whatever_the_lists_order(rows, builder):
    lists = [field_of(name, "request", "string[]", holds="ad_id") for name in ("feature__a", "feature__b")]
    table = rows.append_column("feature__a", rows["feature__recent"]).append_column(
        "feature__b", rows["feature__recent"]
    )
    encoder = builder(table, [field_of("ad_id", "ad", "string"), *lists])
    retriever = RetrieverNetwork(encoder, RetrieverSettings(dim=8)).eval()
    first, second = (
        retriever._towers(encoder.encode(pa.table({field.column: [["ad1", "ad2"]]}), "request"))["recent"]
        for field in lists
    )
    torch.testing.assert_close(first, second)
    assert first.abs().max() > 0
