"""The ads with little history."""

import numpy as np

from adloom.operators.baseline import lifetime_values
from adloom.operators.features import ad, event, events, feature
from adloom.operators.features.compiler import compile_feature
from adloom.operators.features.engine import FeatureEngine
from adloom.operators.index.bitmaps import set_bits
from adloom.operators.index.layout import TILE, WORD, round_up
from adloom.operators.index.sampling import Lottery
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.memory import grown
from adloom.schemas.attributes import Attributes
from adloom.schemas.rows import NULL
from adloom.schemas.settings.auction import ExplorationSettings


class NewAds:
    """Two strata: the ads that were never shown, and those with too few impressions.

    The count is the baseline's own, so exploration starts with no backfill.
    """

    def __init__(self, settings: ExplorationSettings, catalog: Catalog) -> None:
        self.settings, self._catalog = settings, catalog
        shown = events.where(event.type == "impression").by(ad.id).count()
        self.graph = compile_feature(feature(shown, name="exploration_impressions"), Attributes())
        self.impressions = np.zeros(0, np.int32)  # by slot, and counted no further than needed
        self._lots, self._strata = np.zeros(0, np.uint16), np.zeros((2, 0), np.uint64)

    def written(self, slots: np.ndarray) -> None:
        """Follow the catalogue. `recount` must follow for these slots."""
        capacity = round_up(max(self._catalog.capacity, 1), TILE)
        if capacity > len(self._lots):
            self.impressions, self._lots = grown(self.impressions, capacity), grown(self._lots, capacity)
            self._strata = np.pad(self._strata, ((0, 0), (0, capacity // WORD - self._strata.shape[1])))
        self.impressions[slots] = 0
        self._lots[slots] = self._catalog.rows(slots).held_words("ad_id").astype(np.uint16)

    def recount(self, slots: np.ndarray, features: FeatureEngine) -> None:
        enough = self.settings.impressions
        if not len(slots := slots[self.impressions[slots] < enough]):
            return
        counted = lifetime_values(features, self._catalog.rows(slots), self.graph)
        assert counted is not None
        # A count that has failed shows no ad to be new.
        counts = self.impressions[slots] = np.where(counted.words == NULL, enough, counted.words).clip(
            0, enough
        )
        set_bits(self._strata[0], slots, (counts == 0).view(np.uint8))
        set_bits(self._strata[1], slots, ((counts > 0) & (counts < enough)).view(np.uint8))

    def lottery(self, size: int, seed: int) -> Lottery:
        return Lottery(self._strata, self._lots, size, seed)
