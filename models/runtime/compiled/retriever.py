"""`RetrieverNetwork` on two tapes: the user towers for one request, and the ad tower for one ad."""

import numpy as np
import torch

from adloom.models.interface import ExpertQuery, Floats
from adloom.models.nn.retriever import ABSENT, ContextMap, Expert, RecentTower, RetrieverNetwork
from adloom.models.runtime.compiled.embedding import Encoded, EncodedRequests, TapeInputs
from adloom.models.runtime.compiled.layers import history_inputs, linear, mlp, scaled_inputs, weighted_sum
from adloom.models.runtime.compiled.tape import Registers, Tape


class CompiledRetriever:
    def __init__(self, retriever: RetrieverNetwork) -> None:
        history = None if retriever.recent is None else retriever.history
        self._requests = TapeInputs(retriever.table, retriever.pool_request, history=history)
        self._ads, self._rows = TapeInputs(retriever.table, retriever.pool_ad), 2 * retriever.settings.experts
        self._popularity, self._bias_scale = retriever.popularity.numpy(), np.float32(retriever.bias_scale)
        self._user_towers = Tape.record(lambda tape: _query(tape, retriever))
        self._ad_tower = Tape.record(lambda tape: _ad(tape, retriever))

    def embed_ads(self, ads: Encoded) -> tuple[Floats, Floats]:
        outputs = self._ad_tower(np.zeros((1, 0), np.float32), self._ads(ads), np.array([len(ads.ids)]))
        return outputs[:, 1:].copy(), (outputs[:, 0] + self._popularity[ads.ids[:, 0]]) * self._bias_scale

    def queries(self, request: EncodedRequests) -> list[ExpertQuery]:
        rows, queries = self._rows, self._user_towers.of_requests(self._requests(request))
        return [ExpertQuery(query[rows:].reshape(rows, -1), query[:rows]) for query in queries]


def _ad(tape: Tape, retriever: RetrieverNetwork) -> Registers:
    """The bias, and then the vector."""
    hidden = tape.add(*tape.input(retriever.pool_ad.fields, retriever.settings.dim, of_candidate=True))
    if retriever.ad_dense is not None:
        dense = np.concatenate(scaled_inputs(tape, retriever.ad_scaler, of_candidate=True))
        hidden = tape.add(hidden, linear(tape, retriever.ad_dense, dense))
    return np.concatenate([linear(tape, retriever.ad_bias, hidden), tape.normalize(hidden)])


def _query(tape: Tape, retriever: RetrieverNetwork) -> Registers:
    """The offsets, and then the weights."""
    settings, towers = retriever.settings, _towers(tape, retriever)
    outputs = [
        _expert(tape, expert, tape.add(*(towers[name] for name in names)))
        for expert, names in zip(retriever.experts, retriever.assignment, strict=True)
        if isinstance(expert, Expert)
    ]
    values, keys, priors = map(np.stack, zip(*outputs, strict=True))
    logits = tape.multiply(values, tape.constant(1 / settings.temperature))
    gates = tape.add(
        tape.multiply(keys, tape.constant(settings.dim**-0.5)),
        tape.multiply(logits, tape.constant(retriever.sharpness)),
    )
    logits = tape.multiply(logits, tape.constant(retriever.score_scale))
    weights, offsets = _in_context(tape, retriever.context, towers["cohort"], np.concatenate([logits, gates]))
    of_logits, of_gates = np.split(offsets, 2)
    return np.concatenate([of_logits, tape.add(of_gates, priors), weights.ravel()])


def _towers(tape: Tape, retriever: RetrieverNetwork) -> dict[str, Registers]:
    dim = retriever.settings.dim
    tokens = tape.input(retriever.pool_request.fields, dim)
    numbers, vectors = scaled_inputs(tape, retriever.scaler)
    parts = {
        "interests": [*tokens[retriever.interest_fields.numpy()]],
        "cohort": [*tokens[retriever.cohort_fields.numpy()]],
    }
    if retriever.recent is not None:
        items, present, means = history_inputs(tape, retriever.history, dim)
        parts["recent"] = [_recent(tape, retriever.recent, items, present)]
        parts["interests"] += [*means]
    if retriever.cohort is not None:
        parts["cohort"] += [linear(tape, retriever.cohort, numbers)]
    if retriever.outside is not None:
        parts["outside"] = [linear(tape, retriever.outside, vectors)]
    zeros = tape.constant(torch.zeros(dim))
    return {name: tape.add(*(terms or [zeros])) for name, terms in parts.items()}


def _recent(tape: Tape, tower: RecentTower, items: Registers, present: Registers) -> Registers:
    query = linear(tape, tower.query, tape.add(*items[tower.newest.numpy()]))
    scores = tape.add(tape.products(query, items), tape.constant(tower.recency))
    absent = tape.multiply(tape.add(present, tape.constant(-1)), tape.constant(-ABSENT))
    return weighted_sum(tape, tape.softmax(tape.add(scores, absent)), items)


def _expert(tape: Tape, expert: Expert, tower: Registers) -> tuple[Registers, Registers, Registers]:
    hidden = tape.layer_norm(tower, expert.norm)
    hidden = tape.add(hidden, mlp(tape, expert.refine, hidden))
    gate = linear(tape, expert.gate, hidden)
    return tape.normalize(hidden), gate[:-1], gate[-1]


def _in_context(
    tape: Tape, context_map: ContextMap, context: Registers, rows: Registers
) -> tuple[Registers, Registers]:
    m, beta, s = np.split(linear(tape, context_map.linear, context), [len(context), 2 * len(context)])
    low_rank = tape.linear(tape.multiply(tape.linear(rows, context_map.p.T), s), context_map.q)
    return tape.add(rows, tape.multiply(rows, m), low_rank), tape.products(beta, rows)
