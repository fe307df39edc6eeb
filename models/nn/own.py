"""A ranker whose tokens interact in the user's own torch module."""

from collections.abc import Callable

from torch import Tensor, nn

from adloom.models.inputs.encoder import Encoder
from adloom.models.nn.ranker import BaseRanker
from adloom.schemas.settings.training import RankerSettings

# From the numbers of request and candidate tokens, and their width.
ModuleMaker = Callable[[int, int, int], nn.Module]


class OwnRanker(BaseRanker):
    """`own` takes request tokens [n, r, d] and candidate tokens [n, c, d], and gives logits [n, 2]."""

    def __init__(self, encoder: Encoder, settings: RankerSettings, make: ModuleMaker) -> None:
        super().__init__(encoder, settings)
        self.own = make(self.request_tokens, self.candidate_tokens, settings.dim)

    def interact(self, request_brd: Tensor, candidates_bncd: Tensor) -> Tensor:
        tokens = request_brd.repeat_interleave(candidates_bncd.shape[1], 0), candidates_bncd.flatten(0, 1)
        if self.training and len(tokens[0]) == 1:  # batch normalisation refuses one row
            return self.interact(request_brd, candidates_bncd.repeat(1, 2, 1, 1))[:1]
        logits: Tensor = self.own(*tokens)
        return logits
