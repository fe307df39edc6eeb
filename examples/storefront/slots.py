"""Sponsored slots: the ads of a result as HTML, with their tracking addresses."""

from .ads import Json
from .cards import card
from .catalogue import OFFERS
from .markup import Html, html

_SLOTS = """
<section class="sponsored" aria-label="Sponsored">
  <h2>{heading} <span class="label">Sponsored</span></h2>
  <div class="grid">{slots}</div>
</section>"""

# A lazy pixel is fetched only once its slot is near the screen.
_SLOT = """
<a class="card" href="{click_url}" rel="sponsored nofollow" data-ad="{ad_id}" data-decision="{decision_id}">
  <img class="pixel" src="{impression_url}" alt="" width="1" height="1" loading="lazy">
  {card}
  <span class="auction">{chance} likely · {price} a click</span>
</a>"""


def sponsored(heading: str, ads: list[Json]) -> Html:
    slots = [_slot(ad) for ad in ads if ad["ad_id"] in OFFERS]  # an ad can outlive its product by a moment
    return html(_SLOTS, heading=heading, slots=slots) if slots else Html()


def _slot(ad: Json) -> Html:
    return html(
        _SLOT,
        click_url=ad["click_url"],
        impression_url=ad["impression_url"],
        ad_id=ad["ad_id"],
        decision_id=ad["decision_id"],
        card=card(OFFERS[ad["ad_id"]]),
        # Shown so that you can watch the auction. A real shop keeps these to itself.
        chance=f"{ad['p_click']:.1%}",
        price=f"${ad['price_micros'] / 1e6:.2f}",
    )
