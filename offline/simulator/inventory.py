"""Simulated ads. Ad i is in category i modulo their number, as are its campaign and its advertiser."""

import numpy as np
import pyarrow as pa

from adloom.offline.simulator.people import People
from adloom.offline.simulator.traits import Doubles, Ints, Traits, numbered, word_lists, words
from adloom.offline.simulator.vocabulary import BRANDS, BRANDS_PER_CATEGORY, CATEGORIES, TAGS

_ADS_PER_CAMPAIGN = 5
_ADS_PER_ADVERTISER = 15

# What each of a user's interests, and each placement, adds to the log-odds of a click.
_INTEREST = np.array([[2.6], [2.3], [2.0]])
_PLACEMENT = np.array([0.0, 0.3, -0.3])
# In a search, these take the interests' place: for an ad that is off topic, and for each unit of relevance.
_OFF_TOPIC, _RELEVANT = -2.0, 4.0


def campaign_of(ads: Ints) -> Ints:
    return _group(ads, _ADS_PER_CAMPAIGN)


def _group(ads: Ints, size: int) -> Ints:
    within, category = np.divmod(ads, len(CATEGORIES))
    return np.asarray(within // size * len(CATEGORIES) + category)


class Inventory:
    """The traits of some ads, as arrays. `tags` is a bit mask, and `appeal` is in no attribute."""

    def __init__(self, traits: Traits, ads: Ints) -> None:
        self.numbers = ads
        self._advertisers = _group(ads, _ADS_PER_ADVERTISER)
        self.category = ads % len(CATEGORIES)
        self.brand = self.category * BRANDS_PER_CATEGORY + traits.pick(
            "brand", self._advertisers, BRANDS_PER_CATEGORY
        )
        self.tags = 1 << traits.pick("first tag", ads, len(TAGS)) | 1 << traits.pick(
            "second tag", ads, len(TAGS)
        )
        self.price_level = traits.logistic("dearness", ads)
        self.price = np.round(30 * np.exp(0.7 * self.price_level), 2)
        self.appeal = 0.35 * traits.logistic("brand appeal", self.brand) + 0.25 * traits.logistic(
            "appeal", ads
        )

    def columns(self) -> dict[str, pa.Array]:
        """The columns that ads and events share."""
        return {
            "ad_id": numbered("ad", self.numbers),
            "campaign_id": numbered("campaign", campaign_of(self.numbers)),
            "advertiser_id": numbered("advertiser", self._advertisers),
            "ad__category": words(CATEGORIES, self.category),
            "ad__brand": words(BRANDS, self.brand),
            "ad__tags": word_lists(TAGS, self.tags),
            "ad__price": pa.array(self.price),
        }

    def click_probability(
        self,
        people: People,
        time: int | Ints,
        position: int | Ints,
        placement: int | Ints,
        relevance: Doubles | None,
        trend: float | Doubles,
    ) -> Doubles:
        """The chance that the user looks at that position, times the chance that the ad then tempts."""
        wanted = (_INTEREST * (people.interests(time) == self.category)).max(axis=0)
        if relevance is not None:
            wanted = np.where(np.isnan(relevance), wanted, _OFF_TOPIC + _RELEVANT * relevance)
        log_odds = (
            -3.2
            + wanted
            + 0.7 * (self.tags >> people.favourite_tag & 1)
            + 0.25 * self.price_level * (people.age - 42) / 18  # older users like dearer things
            + 0.3 * people.click_bias
            + self.appeal
            + _PLACEMENT[placement]
            + trend
        )
        return np.asarray(np.power(position, -0.4) / (1 + np.exp(-log_odds)))

    def conversion_probability(self, people: People) -> Doubles:
        """Given a click: cheap things sell, and so do those of a lasting interest."""
        log_odds = -2.2 - 0.6 * self.price_level + 1.0 * (people.lasting_interest == self.category)
        return np.asarray(1 / (1 + np.exp(-log_odds)))
