"""The shop's routes: what each page asks of adloom."""

import uuid
from contextvars import ContextVar
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from . import catalogue, pages
from .ads import Adloom
from .markup import Html

ADLOOM = web.AppKey("adloom", Adloom)
VISITOR = ContextVar[str]("visitor")
SLOTS = 4
MAX_QUERY = 100  # characters; adloom refuses over 512, or over 64 words

routes = web.RouteTableDef()


@routes.get("/")
async def home(request: web.Request) -> web.Response:
    return _page(pages.home(await request.app[ADLOOM].rank(VISITOR.get(), "home", SLOTS)))


@routes.get("/search")
async def search(request: web.Request) -> web.Response:
    query = request.query.get("q", "")[:MAX_QUERY].strip()
    if not any(map(str.isalnum, query)):  # a query with no words counts as none, and would get any ad
        raise web.HTTPFound("/")
    ads = await request.app[ADLOOM].rank(VISITOR.get(), "search", SLOTS, query=query)
    return _page(pages.listing(f"Results for “{query}”", catalogue.search(query), ads, query))


@routes.get("/category/{name}")
async def category(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    if name not in catalogue.CATEGORIES:
        raise web.HTTPNotFound
    where = {"attribute": "category", "in": [name]}
    ads = await request.app[ADLOOM].rank(VISITOR.get(), "category", SLOTS, where=where)
    return _page(pages.listing(name.title(), catalogue.in_category(name), ads))


@routes.get("/product/{offer}")
async def product(request: web.Request) -> web.Response:
    offer = _offer(request)
    where = {
        "all": [
            {"attribute": "category", "in": [offer.product.kind.category]},
            {"not": {"attribute": "product_id", "in": [offer.product.id]}},
        ]
    }
    ads = await request.app[ADLOOM].rank(VISITOR.get(), "product", SLOTS, where=where)
    return _page(pages.product(offer, uuid.uuid4().hex, ads))


@routes.post("/product/{offer}")
async def buy(request: web.Request) -> web.Response:
    offer, form = _offer(request), await request.post()
    order_id = str(form.get("order_id") or uuid.uuid4().hex)
    # The browser may supply the decision id, since adloom checks its signature and its ad.
    decision_id = str(form.get("decision_id", "")) or None
    value = offer.price_cents / 100
    await request.app[ADLOOM].purchase(order_id, VISITOR.get(), offer.id, value, decision_id)
    raise web.HTTPSeeOther(f"{offer.path}/thanks")


@routes.get("/product/{offer}/thanks")
async def thanks(request: web.Request) -> web.Response:
    text = f"Your {_offer(request).product.title} would be on its way, if this shop were real."
    return _page(pages.notice("Thank you for your order", text))


@routes.get("/sellers")
async def sellers(_: web.Request) -> web.Response:
    return _page(pages.sellers())


@routes.get("/spend.json")
async def spend(request: web.Request) -> web.Response:
    """Open to all for the sake of the example. A real shop shows a seller only its own."""
    return web.json_response(await request.app[ADLOOM].spend())


def make_app(adloom: Adloom) -> web.Application:
    app = web.Application(middlewares=[_remember_visitor, _not_found])
    app[ADLOOM] = adloom
    app.add_routes([*routes, web.static("/static", Path(__file__).parent / "static")])
    return app


def _page(page: Html, status: int = 200) -> web.Response:
    # A cached page would repeat its decision ids, and each of those counts only once.
    headers = {"Cache-Control": "no-store"}
    return web.Response(text=page, status=status, content_type="text/html", headers=headers)


def _offer(request: web.Request) -> catalogue.Offer:
    if offer := catalogue.OFFERS.get(request.match_info["offer"]):
        return offer
    raise web.HTTPNotFound


@web.middleware
async def _remember_visitor(request: web.Request, handler: Handler) -> web.StreamResponse:
    known = request.cookies.get("visitor")
    VISITOR.set(known or uuid.uuid4().hex)
    response = await handler(request)
    if not known:
        response.set_cookie("visitor", VISITOR.get(), httponly=True, samesite="Lax")
    return response


@web.middleware
async def _not_found(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        return _page(pages.notice("There is no such page", "Try one of these."), 404)
