"""The shop's pages."""

from urllib.parse import urlencode

from .ads import Json
from .cards import grid, money, rating
from .catalogue import CATEGORIES, OFFERS, OFFERS_OF, POPULAR, SELLERS, Offer
from .markup import Html, html
from .pictures import picture
from .slots import sponsored

_SUGGESTIONS = ("hiking boots", "rain jacket", "red backpack", "sneakers", "gift")

_LAYOUT = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · Fernwick</title>
<link rel="icon" href="/static/logo.svg">
<link rel="stylesheet" href="/static/style.css">
<script src="/static/shop.js" defer></script>
<a class="strip" href="/sellers">Sellers have spent <b data-spend>…</b> on ads. <u>See who</u></a>
<header>
  <a class="logo" href="/"><img src="/static/logo.svg" alt="" width="30" height="30">Fernwick</a>
  <form action="/search" role="search">
    <input type="search" name="q" value="{query}" maxlength="100" aria-label="Search"
      placeholder="Boots, tents, kettles…">
    <button>Search</button>
  </form>
  <nav>{categories}</nav>
</header>
<main>{body}</main>
<footer>Fernwick is a made-up shop with ads by adloom. Nothing here is for sale.</footer>
</html>"""

_HOME = """
<section class="hero">
  <div>
    <h1>Good gear for the long way round</h1>
    <p>Search, open a sponsored product, then come back and see it move up.</p>
    <p class="chips">{suggestions}</p>
  </div>
  <div class="showcase">{pictures}</div>
</section>
{sponsored}
<h2>Best sellers</h2>
{grid}"""

_PRODUCT = """
<p class="crumbs"><a href="/">Home</a> / <a href="/category/{category}">{category_name}</a> / {kind}</p>
<article class="product">
  {picture}
  <div>
    <span class="brand">{brand}</span>
    <h1>{name}, {colour}</h1>
    {rating}
    <p class="price">{price}</p>
    <p>Sold by <b>{seller}</b>. In stock, with free delivery and 60 days to return it.</p>
    <form method="post" data-ad="{offer_id}">
      <input type="hidden" name="order_id" value="{order_id}">
      <input type="hidden" name="decision_id">
      <button>Buy now</button>
    </form>
    <p class="auction">{seller} has spent <b data-spend="{seller_id}">…</b> on ads.</p>
    {others}
  </div>
</article>
{sponsored}"""

_SELLERS = """
<h1>Sellers' ad spend</h1>
<p>A seller pays when its sponsored product is clicked. Its ads stop once the day's budget is spent.</p>
<table>
  <tr><th>Seller<th>Ads<th>Daily budget<th>Spent in all</tr>
  {rows}
</table>"""
_SELLER = '<tr><td>{name}<td>{ads}<td>{budget}<td><b data-spend="{id}">…</b></tr>'

_NOTICE = '<section class="notice"><h1>{title}</h1><p>{text}</p><p class="chips">{suggestions}</p></section>'


def home(ads: list[Json]) -> Html:
    best = {offer.product.kind.name: offer.product for offer in reversed(POPULAR)}
    body = html(
        _HOME,
        suggestions=_suggestions(),
        pictures=[picture(best[kind]) for kind in ("Backpack", "Tent", "Lantern")],
        sponsored=sponsored("Picked for you", ads),
        grid=grid(POPULAR[:12]),
    )
    return _layout("Outdoor gear", body)


def listing(title: str, offers: list[Offer], ads: list[Json], query: str = "") -> Html:
    body = html(
        "<h1>{title}</h1>{sponsored}<h2>{count}</h2>{grid}",
        title=title,
        sponsored=sponsored("From our sellers", ads),
        count={0: "No products found", 1: "1 product"}.get(len(offers), f"{len(offers)} products"),
        grid=grid(offers) if offers else html('<p class="chips">{links}</p>', links=_suggestions()),
    )
    return _layout(title, body, query)


def product(offer: Offer, order_id: str, ads: list[Json]) -> Html:
    item = offer.product
    link = '<a class="offer" href="{path}">Also from {seller} <b>{price}</b></a>'
    body = html(
        _PRODUCT,
        category=item.kind.category,
        category_name=item.kind.category.title(),
        kind=item.kind.name,
        picture=picture(item),
        brand=item.brand,
        name=item.name,
        colour=item.colour,
        rating=rating(item),
        price=money(offer.price_cents),
        seller=offer.seller.name,
        seller_id=offer.seller.id,
        offer_id=offer.id,
        order_id=order_id,
        others=[
            html(link, path=other.path, seller=other.seller.name, price=money(other.price_cents))
            for other in OFFERS_OF[item]
            if other != offer
        ],
        sponsored=sponsored("You may also like", ads),
    )
    return _layout(item.title, body)


def sellers() -> Html:
    rows = [
        html(
            _SELLER,
            id=seller.id,
            name=seller.name,
            ads=sum(offer.seller == seller for offer in OFFERS.values()),
            budget=money(seller.daily_budget_cents),
        )
        for seller in SELLERS
    ]
    return _layout("Sellers", html(_SELLERS, rows=rows))


def notice(title: str, text: str) -> Html:
    return _layout(title, html(_NOTICE, title=title, text=text, suggestions=_suggestions()))


def _suggestions() -> list[Html]:
    return [html('<a href="/search?{q}">{s}</a>', q=urlencode({"q": s}), s=s) for s in _SUGGESTIONS]


def _layout(title: str, body: Html, query: str = "") -> Html:
    categories = [html('<a href="/category/{c}">{name}</a>', c=c, name=c.title()) for c in CATEGORIES]
    return html(_LAYOUT, title=title, query=query, categories=categories, body=body)
