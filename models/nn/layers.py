"""Layers that both models use."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adloom.models.inputs.encoder import Encoder
from adloom.models.inputs.fields import Field, select


class EmbeddingNetwork(nn.Module):
    """A network with an embedding table, and what learning needs to go on with it later."""

    kind: str  # its section of the settings
    squares: Tensor  # Adagrad's sum for each row
    centres: Tensor | None  # the prior's mean for each row, if that is not zero

    def __init__(self, encoder: Encoder, dim: int, spread: float) -> None:
        super().__init__()
        self.table = nn.Parameter(spread * torch.randn(encoder.ids + 1, dim))
        self.register_buffer("squares", torch.zeros(encoder.ids + 1))
        self.register_buffer("centres", None)


class Mlp(nn.Module):
    """Linear layers with ReLU between them. Pruning shrinks the hidden widths."""

    def __init__(self, *widths: int, bias: bool = True) -> None:
        super().__init__()
        self.stack = nn.ModuleList(nn.Linear(widths[i], widths[i + 1], bias) for i in range(len(widths) - 1))

    @property
    def linears(self) -> list[nn.Linear]:
        return [layer for layer in self.stack if isinstance(layer, nn.Linear)]

    def forward(self, x: Tensor) -> Tensor:
        for index, linear in enumerate(self.stack):
            x = linear(x.relu_() if index else x)
        return x


class FieldPool(nn.Module):
    """Mean pooling into one token a field: the mean embedding of its known ids, or zeros."""

    field_of_column: Tensor

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        self.fields = len(fields)
        self.sparse = False  # whether a parameter's gradient has only the rows that were used
        self.widths = np.array([field.width for field in fields], np.int64)
        owners = [index for index, field in enumerate(fields) for _ in range(field.width)]
        self.register_buffer("field_of_column", torch.tensor(owners, dtype=torch.int64), persistent=False)

    def forward(self, table: Tensor, ids_nw: Tensor) -> Tensor:
        shape = (len(ids_nw), self.fields, table.shape[1])
        if not self.fields:
            return table.new_zeros(shape)
        ids, tokens = self._known(ids_nw)
        return self._bags(table, ids, tokens, tokens, shape[0] * shape[1]).view(shape)

    def summed(self, table: Tensor, ids_nw: Tensor) -> Tensor:
        """The sum of each row's tokens, [n, d]."""
        ids, tokens = self._known(ids_nw)
        return self._bags(table, ids, tokens, tokens // self.fields, len(ids_nw))

    def _known(self, ids_nw: Tensor) -> tuple[Tensor, Tensor]:
        """The ids that are not 0, and the number of each one's token."""
        rows, columns = ids_nw.nonzero(as_tuple=True)
        return ids_nw[rows, columns].long(), rows * self.fields + self.field_of_column[columns]

    def _bags(self, table: Tensor, ids: Tensor, tokens: Tensor, bags: Tensor, count: int) -> Tensor:
        sizes, weights = torch.bincount(bags, minlength=count), 1 / torch.bincount(tokens)[tokens]
        starts, sparse = sizes.cumsum(0) - sizes, self.sparse and table.is_leaf
        return F.embedding_bag(ids, table, starts, mode="sum", sparse=sparse, per_sample_weights=weights)


class HistoryEmbedding(nn.Module):
    """The ads in a user's history lists, each as the sum of its id's and its attributes' embeddings."""

    ads: Tensor
    recent_columns: Tensor

    def __init__(self, encoder: Encoder, recent: int) -> None:
        super().__init__()
        lists = select(encoder.fields, "request", "history")
        places = [place for field in lists for place in range(field.width)]
        self.recent = np.flatnonzero(np.less(places, recent))
        self.slots = len(self.recent)
        self.ages = [places[column] for column in self.recent]  # each slot's place in its own list
        self.pool_lists = FieldPool(lists)
        self.pool_ad = FieldPool(select(encoder.fields, "ad", "id"))
        self.register_buffer("ads", torch.cat([encoder.known_ads, encoder.newcomers]), persistent=False)
        self.register_buffer("recent_columns", torch.tensor(self.recent), persistent=False)

    def forward(
        self, table: Tensor, history_bw: Tensor, ads: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The lists' newest ads [b, slots, d], which of them exist, and each list's mean [b, lists, d].

        A history holds rows of `ads`, which has each ad's ids. By default they are those of training.
        """
        # Each distinct ad is embedded once. The padding makes place 0 mean "none" here too.
        distinct, places = F.pad(history_bw, (1, 0)).unique(return_inverse=True)
        items = self.pool_ad.summed(table, (self.ads if ads is None else ads)[distinct])
        recent = places[:, self.recent_columns + 1]
        newest = items.index_select(0, recent.flatten()).view(*recent.shape, table.shape[1])
        return newest, recent > 0, self.pool_lists(items, places[:, 1:])

    def thinned(self, history_bw: Tensor, share: float) -> Tensor:
        """Without that share of the ads, by chance. Older ones move up, and no list is emptied."""
        lists = []
        for own in history_bw.split(self.pool_lists.widths.tolist(), 1):
            kept = (torch.rand_like(own, dtype=torch.float32) >= share) & (own > 0)
            kept[:, 0] |= ~kept.any(1)
            lists.append((own * kept).gather(1, (~kept).byte().argsort(dim=1, stable=True)))
        return torch.cat(lists, 1)
