"""A cross network beside an MLP, after DCN-V2 (arXiv:2008.13535). See docs/own-ranker.md."""

import torch
from torch import Tensor, nn


class Ranker(nn.Module):
    def __init__(self, request_tokens: int, candidate_tokens: int, dim: int) -> None:
        super().__init__()
        width = (request_tokens + candidate_tokens) * dim
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 32), nn.Linear(32, width)) for _ in range(2)
        )
        self.deep = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Dropout(0.1))
        self.heads = nn.Linear(width + 64, 2)

    def forward(self, request: Tensor, candidate: Tensor) -> Tensor:
        first = crossed = torch.cat([request, candidate], 1).flatten(1)
        for cross in self.crosses:
            crossed = crossed + first * cross(crossed)
        return self.heads(torch.cat([crossed, self.deep(first)], 1))
