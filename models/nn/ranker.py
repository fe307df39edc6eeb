"""The ranker: Wukong Turbo with attention over history, and click and conversion heads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adloom.models.inputs.encoder import Encoder, Inputs
from adloom.models.inputs.fields import Side, select
from adloom.models.nn.layers import EmbeddingNetwork, FieldPool, HistoryEmbedding, Mlp
from adloom.models.nn.wukong import CrossLayerAttention, Layer
from adloom.schemas.settings.training import RankerSettings

DENSE_TOKENS = 4
POSITIONS = 32


class Tokens(nn.Module):
    """One side's inputs as tokens: one for each id field, and a few for all of its numbers."""

    def __init__(self, encoder: Encoder, side: Side, dim: int) -> None:
        super().__init__()
        self.scaler = encoder.scaler(side)
        self.pool = FieldPool(select(encoder.fields, side, "id"))
        self.dense = nn.Linear(self.scaler.width, DENSE_TOKENS * dim) if self.scaler.width else None
        self.count = self.pool.fields + (DENSE_TOKENS if self.dense else 0)

    def forward(self, table: Tensor, inputs: Inputs) -> Tensor:
        tokens: Tensor = self.pool(table, inputs.ids)
        if self.dense is None:
            return tokens
        return torch.cat([tokens, self.dense(self.scaler.dense(inputs)).unflatten(1, (DENSE_TOKENS, -1))], 1)


class HistoryAttention(nn.Module):
    """Attention from each candidate over the user's history, which is encoded once a request."""

    def __init__(self, encoder: Encoder, settings: RankerSettings) -> None:
        super().__init__()
        self.history = HistoryEmbedding(encoder, settings.history)
        self.places = nn.Parameter(torch.zeros(self.history.slots, settings.dim))
        self.encode = Mlp(settings.dim, 2 * settings.dim, settings.dim)
        self.query = nn.Linear(settings.dim, settings.dim)

    def forward(
        self, table: Tensor, history_bw: Tensor, history_ads: Tensor | None, ads_bnd: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Request tokens, one for each list, and two candidate tokens."""
        items, present, means = self.history(table, history_bw, history_ads)
        items = (items + self.encode(items + self.places)) * present.unsqueeze(-1)
        # Empty slots are zeros, and soak up the attention of a candidate that resembles nothing.
        attended = ((ads_bnd + self.query(ads_bnd)) @ items.mT).softmax(-1) @ items
        return means, torch.stack([attended, attended * ads_bnd], 2)


class BaseRanker(EmbeddingNetwork):
    """A ranking network, from a request and its candidates to logits of click and conversion.

    This part makes the tokens, and a subclass lets them interact.
    """

    kind = "ranker"

    def __init__(self, encoder: Encoder, settings: RankerSettings) -> None:
        super().__init__(encoder, settings.dim, 0.05)
        dim, self.settings = settings.dim, settings
        self.request, self.ad, self.pair = (Tokens(encoder, side, dim) for side in ("request", "ad", "pair"))
        # A constant token, so that a project with no request inputs has a request group too.
        self.anchor = nn.Parameter(0.1 * torch.randn(1, 1, dim))
        lists = len(select(encoder.fields, "request", "history"))
        self.attention = HistoryAttention(encoder, settings) if lists else None
        self.request_tokens = 1 + self.request.count + lists
        self.candidate_tokens = self.ad.count + self.pair.count + (2 if lists else 0)
        self.position_effect = nn.Parameter(torch.zeros(POSITIONS + 1))

    def forward(
        self,
        request: Inputs,
        ads: Inputs,
        pairs: Inputs,
        position: Tensor | None = None,
        history_ads: Tensor | None = None,
    ) -> Tensor:
        """Click and conversion logits [b * n, 2] for b requests with n consecutive candidates each.

        `position` (-1 where unknown) is given in training only, to take its effect out of the rest.
        """
        logits = self.interact(*self._tokens(request, ads, pairs, history_ads))
        if position is None:
            return logits
        return logits + F.pad(self.position_effect[(position + 1).clamp(0, POSITIONS)].unsqueeze(1), (0, 1))

    def interact(self, request_brd: Tensor, candidates_bncd: Tensor) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def centre_ads(self, embeddings: Tensor) -> None:
        """Start the ads' rows near these, and let the prior hold them there."""
        self.centres = F.pad(embeddings, (0, 0, 0, len(self.table) - len(embeddings)))
        self.table.add_(self.centres)

    def _tokens(
        self, request: Inputs, ads: Inputs, pairs: Inputs, history_ads: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        batch = len(request.ids)
        ad_tokens = self.ad(self.table, ads).unflatten(0, (batch, -1))
        candidate_tokens = [ad_tokens, self.pair(self.table, pairs).unflatten(0, (batch, -1))]
        request_tokens = [self.anchor.expand(batch, -1, -1), self.request(self.table, request)]
        if self.attention is not None:
            identity = ad_tokens[:, :, : self.ad.pool.fields].sum(2)
            lists, attended = self.attention(self.table, request.history, history_ads, identity)
            request_tokens.append(lists)
            candidate_tokens.append(attended)
        return torch.cat(request_tokens, 1), torch.cat(candidate_tokens, 2)


class RankerNetwork(BaseRanker):
    """Wukong Turbo."""

    def __init__(self, encoder: Encoder, settings: RankerSettings) -> None:
        super().__init__(encoder, settings)
        dim, tokens = settings.dim, settings.tokens
        counts = [(self.request_tokens, self.candidate_tokens)] + [(tokens, tokens)] * (settings.layers - 1)
        self.layers = nn.ModuleList(Layer(*count, settings) for count in counts)
        self.over_request = CrossLayerAttention(tokens, dim)
        self.over_candidates = CrossLayerAttention(tokens, dim)
        self.request_summary = nn.Linear(tokens * dim, tokens * dim)
        self.heads = Mlp(tokens * dim, settings.hidden, 2)

    @property
    def stack(self) -> list[Layer]:
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    def interact(self, request_brd: Tensor, candidates_bncd: Tensor) -> Tensor:
        request_outputs, candidate_outputs = [], []
        for layer in self.layers:
            request_brd, candidates_bncd = layer(request_brd, candidates_bncd)
            request_outputs.append(request_brd)
            candidate_outputs.append(candidates_bncd)
        shared = self.request_summary(self.over_request(request_outputs).flatten(1))
        summary = self.over_candidates(candidate_outputs).flatten(2) + shared.unsqueeze(1)
        logits: Tensor = self.heads(summary).flatten(0, 1)
        return logits
