"""The catalogue as adloom's messages: a campaign for each seller, and an ad for each offer."""

from .ads import Json
from .catalogue import OFFERS, SELLERS

MICROS_PER_CENT = 10_000


def campaigns() -> list[Json]:
    return [
        {"campaign_id": seller.id, "daily_budget_micros": seller.daily_budget_cents * MICROS_PER_CENT}
        for seller in SELLERS
    ]


def ads(shop_url: str) -> list[Json]:
    return [
        {
            "ad_id": offer.id,
            "product_id": offer.product.id,  # several sellers may offer it, and one gets the slot
            "campaign_id": offer.seller.id,
            "advertiser_id": offer.seller.id,
            "bid_micros": offer.bid_cents * MICROS_PER_CENT,
            "landing_url": shop_url + offer.path,
            "keywords": offer.keywords,
            "negative_keywords": offer.seller.negative_keywords,
            "attributes": {"title": offer.product.title, "category": offer.product.kind.category},
        }
        for offer in OFFERS.values()
    ]
