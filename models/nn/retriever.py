"""The retrieval model: specialised user experts, a context-aware ad tower, and the gate between them.

    x   = M(context) a + beta(context)
    l_e = <u_e, x> / T
    g_e = <k_e, x> / sqrt(d) + r_e + lambda l_e
    s   = sum_e softmax(g)_e l_e + b

x is affine in a, so all but `a` and `b` fold into one [2E, d] matrix and offsets for each request.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adloom.models.inputs.encoder import Encoder, Inputs
from adloom.models.inputs.fields import select
from adloom.models.nn.layers import EmbeddingNetwork, FieldPool, HistoryEmbedding, Mlp
from adloom.schemas.attributes import FEATURE_PREFIX
from adloom.schemas.settings.training import RetrieverSettings

CONTEXT_RANK = 4
ABSENT = -1e4  # the score of an empty place in a history


class UserVectors(NamedTuple):
    """The weights and offsets with which requests score ads: a value and a key for each expert."""

    weights: Tensor  # [b, 2E, d]
    offsets: Tensor  # [b, 2E]


class AdVectors(NamedTuple):
    """The embeddings and biases of ads."""

    vectors: Tensor  # [n, d]
    biases: Tensor  # [n]


def score_all(queries: UserVectors, ads: AdVectors) -> Tensor:
    """Every ad's score for every request: [b, n]."""
    # The offsets ride in the product as one more dimension, which saves a pass over [b, 2E, n].
    rows = torch.cat([queries.weights, queries.offsets.unsqueeze(-1)], -1)
    columns = F.pad(ads.vectors, (0, 1), value=1).T
    logits, gates = (half.contiguous() @ columns for half in rows.chunk(2, 1))
    return (gates.softmax(1) * logits).sum(1) + ads.biases


def score_pairs(queries: UserVectors, ads: AdVectors) -> tuple[Tensor, Tensor]:
    """The score [b] and the gate's shares [b, E] of request i with ad i."""
    logits, gates = ((queries.weights * ads.vectors.unsqueeze(1)).sum(-1) + queries.offsets).chunk(2, 1)
    shares = gates.softmax(1)
    return (shares * logits).sum(1) + ads.biases, shares


class RecentTower(nn.Module):
    """A tower that attends over the history, with its newest ads as the query."""

    newest: Tensor  # the slots of each list's first ad

    def __init__(self, ages: list[int], dim: int) -> None:
        super().__init__()
        self.query = nn.Linear(dim, dim)
        self.recency = nn.Parameter(-(torch.tensor(ages) + 1).log())
        self.register_buffer("newest", (torch.tensor(ages) == 0).nonzero()[:, 0], persistent=False)

    def forward(self, items_bld: Tensor, present_bl: Tensor) -> Tensor:
        newest = items_bld[:, self.newest].sum(1)
        scores = (self.query(newest).unsqueeze(1) @ items_bld.mT).squeeze(1) + self.recency
        weights: Tensor = scores.masked_fill(~present_bl, ABSENT).softmax(-1)
        return (weights.unsqueeze(1) @ items_bld).squeeze(1)


class Expert(nn.Module):
    """An expert's head, from a tower's output to the value u, the key k and the prior r."""

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.dropout = nn.Dropout(dropout)
        self.refine = Mlp(dim, 2 * dim, dim)
        self.gate = nn.Linear(dim, dim + 1)

    def forward(self, tower_bd: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.dropout(self.norm(tower_bd))
        hidden = hidden + self.dropout(self.refine(hidden))
        gate = self.gate(hidden)
        return F.normalize(hidden, dim=-1), gate[:, :-1], gate[:, -1]


class ContextMap(nn.Module):
    """An affine map of an ad's embedding, set by the context.

    x = M a + beta with M = diag(1 + m) + P diag(s) Q^T, where m, s and beta come from the context.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.linear = nn.Linear(dim, 2 * dim + CONTEXT_RANK, bias=False)
        nn.init.zeros_(self.linear.weight)
        self.p = nn.Parameter(torch.randn(dim, CONTEXT_RANK) / dim**0.5)
        self.q = nn.Parameter(torch.randn(dim, CONTEXT_RANK) / dim**0.5)

    def forward(self, context_bd: Tensor, rows_bed: Tensor) -> UserVectors:
        """For each row v, the w and o with <v, x> = <w, a> + o."""
        dim = context_bd.shape[1]
        m, beta, s = self.linear(context_bd).unsqueeze(1).split([dim, dim, CONTEXT_RANK], -1)
        return UserVectors(rows_bed * (1 + m) + (rows_bed @ self.p * s) @ self.q.T, (rows_bed * beta).sum(-1))


class RetrieverNetwork(EmbeddingNetwork):
    """The retrieval network: towers that encode requests and ads apart."""

    kind = "retriever"
    interest_fields: Tensor
    cohort_fields: Tensor
    popularity: Tensor

    def __init__(self, encoder: Encoder, settings: RetrieverSettings) -> None:
        super().__init__(encoder, settings.dim, 0.02)
        dim = settings.dim
        self.settings = settings
        self.score_scale = self.bias_scale = 1.0  # fitted afterwards, with the live terms

        self.ad_scaler = encoder.scaler("ad")
        self.pool_ad = FieldPool(select(encoder.fields, "ad", "id"))
        self.ad_dense = _projection(self.ad_scaler.width, dim)
        self.ad_bias = nn.Linear(dim, 1, bias=False)
        # Counted, not learnt: a short log has too few steps for the embeddings to find what is popular.
        self.register_buffer("popularity", settings.popularity * encoder.popularity, persistent=False)

        request_ids = select(encoder.fields, "request", "id")
        is_feature = torch.tensor([field.column.startswith(FEATURE_PREFIX) for field in request_ids]).bool()
        self.register_buffer("interest_fields", is_feature.nonzero()[:, 0], persistent=False)
        self.register_buffer("cohort_fields", (~is_feature).nonzero()[:, 0], persistent=False)
        self.scaler = encoder.scaler("request")
        self.pool_request = FieldPool(request_ids)
        self.history = HistoryEmbedding(encoder, settings.history)
        self.recent = RecentTower(self.history.ages, dim) if self.history.slots else None
        self.cohort = _projection(self.scaler.number_width, dim)
        self.outside = _projection(self.scaler.vector_width, dim)

        has_inputs = {
            "recent": self.recent is not None,
            "interests": self.recent is not None or len(self.interest_fields) > 0,
            "cohort": self.cohort is not None or len(self.cohort_fields) > 0,
            "outside": self.outside is not None,
        }
        self.assignment = _assign([name for name, has in has_inputs.items() if has], settings.experts)
        self.experts = nn.ModuleList(Expert(dim, settings.dropout) for _ in self.assignment)
        self.context = ContextMap(dim)
        self.sharpness = nn.Parameter(torch.full((1,), 0.5))  # lambda

    @property
    def expert_names(self) -> list[str]:
        return ["+".join(towers) for towers in self.assignment]

    def forward(self, request: Inputs, ads: Inputs) -> tuple[UserVectors, AdVectors]:
        return self.encode_requests(request), self.embed_ads(ads)

    def embed_ads(self, ads: Inputs) -> AdVectors:
        ids = ads.ids
        if self.training:  # Hide the ad's own id, so that the attributes alone can place an unseen ad.
            ids = ids.clone()
            ids[:, 0] *= torch.rand(len(ids), device=ids.device) >= self.settings.id_dropout
        hidden = self.pool_ad.summed(self.table, ids)
        if self.ad_dense is not None:
            hidden = hidden + self.ad_dense(self.ad_scaler.dense(ads))
        biases = self.ad_bias(hidden).squeeze(-1) + self.popularity[ids[:, 0]]
        return AdVectors(F.normalize(hidden, dim=-1), biases * self.bias_scale)

    def encode_requests(self, request: Inputs, history_ads: Tensor | None = None) -> UserVectors:
        towers = self._towers(request, history_ads)
        outputs = [
            expert(sum(towers[name] for name in names))
            for expert, names in zip(self.experts, self.assignment, strict=True)
        ]
        values, keys, priors = (torch.stack(parts, 1) for parts in zip(*outputs, strict=True))
        if self.training:
            priors = priors - 30 * (torch.rand_like(priors) < self.settings.gate_dropout)
        logits = values / self.settings.temperature
        gates = keys / self.settings.dim**0.5 + self.sharpness * logits
        weights, offsets = self.context(towers["cohort"], torch.cat([logits * self.score_scale, gates], 1))
        return UserVectors(weights, offsets + F.pad(priors, (len(self.experts), 0)))

    def _towers(self, request: Inputs, history_ads: Tensor | None = None) -> dict[str, Tensor]:
        tokens = self.pool_request(self.table, request.ids)
        towers = {
            "interests": tokens[:, self.interest_fields].sum(1),
            "cohort": tokens[:, self.cohort_fields].sum(1),
        }
        if self.recent is not None:
            history = request.history
            if self.training and self.settings.history_dropout:
                history = self.history.thinned(history, self.settings.history_dropout)
            items, present, means = self.history(self.table, history, history_ads)
            towers["recent"] = self.recent(items, present)
            towers["interests"] = towers["interests"] + means.sum(1)
        if self.cohort is not None:
            towers["cohort"] = towers["cohort"] + self.cohort(self.scaler.numbers(request.numbers))
        if self.outside is not None:
            towers["outside"] = self.outside(self.scaler.vectors(request.vectors))
        return towers


def _projection(width: int, dim: int) -> nn.Linear | None:
    if not width:
        return None
    linear = nn.Linear(width, dim, bias=False)
    nn.init.normal_(linear.weight, std=0.02 / width**0.5)
    return linear


def _assign(towers: list[str], experts: int) -> list[list[str]]:
    """Each expert's towers. Spare experts give a tower a second head; with too few, towers share one."""
    towers = towers or ["cohort"]
    if experts >= len(towers):
        return [[towers[expert % len(towers)]] for expert in range(experts)]
    return [towers[expert::experts] for expert in range(experts)]
