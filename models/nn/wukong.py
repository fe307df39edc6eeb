"""Wukong's layers (arXiv:2403.02545) over two groups of tokens.

Request tokens [b, r, d] never see a candidate, so a request's n candidates share them at every depth.
Candidate tokens [b, n, c, d] see both groups.
"""

import torch
from torch import Tensor, nn

from adloom.models.nn.layers import Mlp
from adloom.schemas.settings.training import RankerSettings


class TokenMix(nn.Module):
    """A linear map across tokens, W X: each output token is a weighted sum of the input tokens."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias)

    def forward(self, x: Tensor) -> Tensor:
        # A product for each row, since one product over all rows needs a transposed copy of them.
        mixed = self.linear.weight.expand(*x.shape[:-2], -1, -1) @ x
        return mixed if self.linear.bias is None else mixed + self.linear.bias.unsqueeze(1)


class Block(nn.Module):
    """A Wukong block.

    X' = LN(concat(FMB(X), LCB(X)) + X), for `own` tokens that may also read `shared` ones.
    """

    def __init__(self, own: int, shared: int, settings: RankerSettings) -> None:
        super().__init__()
        tokens, dim, rank, bias = settings.tokens, settings.dim, settings.rank, settings.bias
        self.fm_tokens = tokens // 2
        self.rank = rank
        # One product gives both Y^T X, for the factorization machine, and the linear-compress block.
        mixed = rank + tokens - self.fm_tokens
        self.mix_own = TokenMix(own, mixed, bias)
        self.mix_shared = TokenMix(shared, mixed, bias=False) if shared else None
        self.fm_norm = nn.LayerNorm((own + shared) * rank, bias=bias)
        hidden = settings.hidden if shared else settings.request_hidden
        self.fm = Mlp((own + shared) * rank, hidden, hidden, self.fm_tokens * dim, bias=bias)
        self.residual = TokenMix(own, tokens, bias) if own != tokens else nn.Identity()
        self.norm = nn.LayerNorm(dim, bias=bias)

    def forward(self, own: Tensor, shared_brd: Tensor | None = None) -> Tensor:
        mixed, seen = self.mix_own(own), own
        if self.mix_shared is not None and shared_brd is not None:
            mixed = mixed + self.mix_shared(shared_brd).unsqueeze(1)
            seen = torch.cat([own, shared_brd.unsqueeze(1).expand(-1, own.shape[1], -1, -1)], -2)
        compressed, linear = mixed.tensor_split([self.rank], -2)
        interactions = (seen @ compressed.mT).flatten(-2)
        fm = self.fm(self.fm_norm(interactions)).unflatten(-1, (self.fm_tokens, -1))
        output: Tensor = self.norm(torch.cat([fm, linear], -2) + self.residual(own))
        return output


class Layer(nn.Module):
    """A block for the request's tokens, and one for each candidate's that also reads those."""

    def __init__(self, request_tokens: int, candidate_tokens: int, settings: RankerSettings) -> None:
        super().__init__()
        self.request = Block(request_tokens, 0, settings)
        self.candidate = Block(candidate_tokens, settings.tokens, settings)

    def forward(self, request_brd: Tensor, candidates_bncd: Tensor) -> tuple[Tensor, Tensor]:
        request_brd = self.request(request_brd)
        return request_brd, self.candidate(candidates_bncd, request_brd)


class CrossLayerAttention(nn.Module):
    """Attention across depth: each token attends, with a learned query, over itself in every layer."""

    def __init__(self, tokens: int, dim: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(tokens, dim))

    def forward(self, outputs: list[Tensor]) -> Tensor:
        stacked = torch.stack(outputs)
        weights = (stacked * self.query).sum(-1).softmax(0)
        return (weights.unsqueeze(-1) * stacked).sum(0)
