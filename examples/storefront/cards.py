"""How a product looks in a list."""

from .catalogue import Offer, Product
from .markup import Html, html
from .pictures import picture

_CARD = """{picture}
<span class="brand">{brand}</span>
<span class="name">{name}, {colour}</span>
{rating}
<span class="price">{price}</span>
<span class="seller">{seller}</span>"""


def money(cents: int) -> str:
    return f"${cents / 100:,.2f}"


def rating(product: Product) -> Html:
    template = '<span class="rating"><b>★</b> {stars} <i>({count})</i></span>'
    return html(template, stars=product.stars, count=f"{product.ratings:,}")


def card(offer: Offer) -> Html:
    product = offer.product
    return html(
        _CARD,
        picture=picture(product),
        brand=product.brand,
        name=product.name,
        colour=product.colour,
        rating=rating(product),
        price=money(offer.price_cents),
        seller=offer.seller.name,
    )


def grid(offers: list[Offer]) -> Html:
    cards = [html('<a class="card" href="{path}">{card}</a>', path=o.path, card=card(o)) for o in offers]
    return html('<div class="grid results">{cards}</div>', cards=cards)
