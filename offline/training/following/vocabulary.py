"""A vocabulary that takes in new ids, and drops those least used of late once it is full."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import torch

from adloom.models.inputs.columns import ColumnReader
from adloom.models.inputs.encoder import Encoder
from adloom.models.inputs.encoder_builder import MIN_COUNT, FrequentKeys
from adloom.models.inputs.fields import AD_IDS, SIDES
from adloom.models.runtime.trained import TrainedModel

_MOST_NEW = 0.1  # of a full vocabulary, at once


class Newcomers:
    """Counts the ids that a model lacks, from one period to the next."""

    def __init__(self, max_ids: int) -> None:
        self._max_ids = max_ids
        self._ads, self._others = FrequentKeys(max_ids), FrequentKeys(max_ids)

    def admitted(self, model: TrainedModel, tables: Iterable[pa.Table]) -> Encoder:
        """The model's encoder, with the ids that these rows have shown to be worth an embedding."""
        old = model.encoder
        ids = [field for field in old.fields if field.has_ids and (model.ranker or field.side != "pair")]
        readers = [
            ColumnReader([f for f in ids if (f.namespace == AD_IDS) == is_ad]) for is_ad in (True, False)
        ]
        known = old.keys.cpu().numpy()
        for table in tables:
            for reader, counted in zip(readers, (self._ads, self._others), strict=True):
                keys = reader.read(table).keys
                counted.add(keys[~np.isin(keys, known)])
        room = max(self._max_ids - old.ids, int(_MOST_NEW * self._max_ids))
        others = self._others.take(room // 2, MIN_COUNT)
        ads = self._ads.take(room - len(others), 1)

        by_row = known[old.rows.cpu().argsort()]
        use = sum(
            net.squares / net.squares.sum().clamp(min=1e-30) for net in (model.retriever, model.ranker) if net
        )
        order = torch.as_tensor(use)[1:].argsort(descending=True, stable=True).cpu().numpy()
        rows = np.sort(order[: max(self._max_ids - len(ads) - len(others), 0)]) + 1
        old_ads, old_others = rows[rows <= old.ads], rows[rows > old.ads]
        encoder = Encoder.of(
            old.fields, np.append(by_row[old_ads], ads), np.append(by_row[old_others], others)
        )
        for side in SIDES:
            encoder.scaler(side).load_state_dict(old.scaler(side).state_dict())
        stays = slice(1, len(old_ads) + 1)
        encoder.known_ads[stays] = encoder.look_up(torch.from_numpy(by_row)[old.known_ads.cpu()[old_ads]])
        popularity = old.popularity.cpu()
        encoder.popularity[1:] = popularity[1:].min()  # that of no click
        encoder.popularity[stays] = popularity[old_ads]
        return encoder
