"""`RankerNetwork` on a tape, for one request and one candidate."""

import numpy as np
import torch

from adloom.models.interface import Counts, Floats
from adloom.models.nn.own import OwnRanker
from adloom.models.nn.ranker import BaseRanker, HistoryAttention, RankerNetwork, Tokens
from adloom.models.nn.wukong import Block, CrossLayerAttention, TokenMix
from adloom.models.runtime.compiled.embedding import Encoded, EncodedRequests, TapeInputs
from adloom.models.runtime.compiled.layers import history_inputs, linear, mlp, scaled_inputs, weighted_sum
from adloom.models.runtime.compiled.tape import Registers, Tape


class CompiledRanker:
    """A user's own module is not compiled. It gets its tokens from the tape."""

    def __init__(self, ranker: BaseRanker) -> None:
        history = None if ranker.attention is None else ranker.attention.history
        self._requests = TapeInputs(ranker.table, ranker.request.pool, history=history)
        self._candidates = TapeInputs(ranker.table, ranker.ad.pool, ranker.pair.pool)
        self._own = ranker if isinstance(ranker, OwnRanker) else None
        if isinstance(ranker, RankerNetwork):
            self._program = Tape.record(lambda tape: _wukong(tape, ranker, *_all_tokens(tape, ranker)))
        else:
            self._program = Tape.record(lambda tape: np.concatenate(_all_tokens(tape, ranker)).ravel())

    def __call__(self, requests: EncodedRequests, candidates: Encoded, counts: Counts) -> Floats:
        """Click and conversion logits [n, 2]."""
        outputs = self._program(self._requests(requests), self._candidates(candidates), counts)
        return _by_module(self._own, outputs, counts) if self._own else outputs


@torch.inference_mode()
def _by_module(ranker: OwnRanker, outputs: Floats, counts: Counts) -> Floats:
    tokens = torch.from_numpy(outputs).unflatten(1, (-1, ranker.settings.dim))
    # A request at a time, since a matrix product may round a row differently in another place.
    parts = [tokens] if (counts == 1).all() else tokens.split(counts[counts > 0].tolist())
    return torch.cat([ranker.own(*part.tensor_split([ranker.request_tokens], 1)) for part in parts]).numpy()


def _all_tokens(tape: Tape, ranker: BaseRanker) -> tuple[Registers, Registers]:
    dim = ranker.settings.dim
    asked = tape.input(ranker.request.pool.fields, dim)
    ad, pair = (tape.input(side.pool.fields, dim, of_candidate=True) for side in (ranker.ad, ranker.pair))
    request = np.concatenate([tape.constant(ranker.anchor[0]), _tokens(tape, ranker.request, asked, False)])
    candidate = np.concatenate([_tokens(tape, ranker.ad, ad, True), _tokens(tape, ranker.pair, pair, True)])
    if ranker.attention is not None:
        lists, attended = _attend(tape, ranker.attention, tape.add(*ad))
        request, candidate = np.concatenate([request, lists]), np.concatenate([candidate, attended])
    return request, candidate


def _wukong(tape: Tape, ranker: RankerNetwork, request: Registers, candidate: Registers) -> Registers:
    requests, candidates = [], []
    for layer in ranker.stack:
        request = _block(tape, layer.request, request)
        candidate = _block(tape, layer.candidate, candidate, request)
        requests.append(request)
        candidates.append(candidate)
    shared = linear(tape, ranker.request_summary, _across_layers(tape, ranker.over_request, requests))
    return mlp(tape, ranker.heads, tape.add(_across_layers(tape, ranker.over_candidates, candidates), shared))


def _tokens(tape: Tape, side: Tokens, pooled: Registers, of_candidate: bool) -> Registers:
    if side.dense is None:
        return pooled
    dense = np.concatenate(scaled_inputs(tape, side.scaler, of_candidate))
    return np.concatenate([pooled, linear(tape, side.dense, dense).reshape(-1, pooled.shape[1])])


def _attend(tape: Tape, attention: HistoryAttention, ad: Registers) -> tuple[Registers, Registers]:
    items, present, means = history_inputs(tape, attention.history, len(ad))
    encoded = mlp(tape, attention.encode, tape.add(items, tape.constant(attention.places)))
    items = tape.multiply(tape.add(items, encoded), present[:, None])
    scores = tape.products(tape.add(ad, linear(tape, attention.query, ad)), items)
    attended = weighted_sum(tape, tape.softmax(scores), items)
    return means, np.stack([attended, tape.multiply(attended, ad)])


def _mix(tape: Tape, mix: TokenMix, tokens: Registers) -> Registers:
    return linear(tape, mix.linear, tokens.T).T


def _block(tape: Tape, block: Block, own: Registers, shared: Registers | None = None) -> Registers:
    mixed, seen = _mix(tape, block.mix_own, own), own
    if block.mix_shared is not None and shared is not None:
        mixed, seen = tape.add(mixed, _mix(tape, block.mix_shared, shared)), np.concatenate([own, shared])
    interactions = tape.layer_norm(tape.products(seen, mixed[: block.rank]).ravel(), block.fm_norm)
    fm = mlp(tape, block.fm, interactions).reshape(block.fm_tokens, -1)
    residual = _mix(tape, block.residual, own) if isinstance(block.residual, TokenMix) else own
    return tape.layer_norm(tape.add(np.concatenate([fm, mixed[block.rank :]]), residual), block.norm)


def _across_layers(tape: Tape, attention: CrossLayerAttention, outputs: list[Registers]) -> Registers:
    depths = np.stack(outputs, 1)
    scores = tape.products(tape.constant(attention.query)[:, None], depths)[:, 0]
    return weighted_sum(tape, tape.softmax(scores), depths).ravel()
