"""A made-up catalogue, the same on every start. It stands in for the shop's database and search engine."""

import random
import re
from dataclasses import dataclass
from itertools import product as pairs


@dataclass(frozen=True)
class Seller:
    id: str
    name: str
    daily_budget_cents: int
    negative_keywords: tuple[str, ...] = ()


@dataclass(frozen=True)
class Kind:
    category: str
    name: str
    usual_cents: int
    styles: tuple[str, ...]
    synonym: str  # a word that shoppers use and titles lack, so sellers buy it as a keyword


@dataclass(frozen=True)
class Product:
    id: str
    kind: Kind
    brand: str
    name: str
    colour: str
    stars: float
    ratings: int

    @property
    def title(self) -> str:
        return f"{self.brand} {self.name}, {self.colour}"


@dataclass(frozen=True)
class Offer:
    """One seller's listing of a product."""

    id: str
    product: Product
    seller: Seller
    price_cents: int
    bid_cents: int
    keywords: tuple[str, ...]

    @property
    def path(self) -> str:
        return f"/product/{self.id}"


SELLERS = (
    Seller("alder", "Alder & Finch", 5000, negative_keywords=("cheap", "used")),
    Seller("basecamp", "Basecamp Corner", 4000),
    Seller("larch", "Larch Street Goods", 2500, negative_keywords=("kids",)),
    Seller("tidewater", "Tidewater Trading", 2000),
    Seller("switchback", "Switchback Supply", 500),
)
KINDS = (
    Kind("footwear", "Hiking Boots", 13000, ("Waterproof", "Leather", "Lightweight"), "walking shoes"),
    Kind("footwear", "Running Shoes", 9500, ("Trail", "Cushioned", "Road"), "sneakers"),
    Kind("footwear", "Rain Boots", 5500, ("Tall", "Insulated", "Rubber"), "wellies"),
    Kind("footwear", "Socks", 1800, ("Merino", "Hiking", "Thermal"), "gift"),
    Kind("clothing", "Rain Jacket", 14000, ("Waterproof", "Packable", "Breathable"), "raincoat"),
    Kind("clothing", "T-Shirt", 3000, ("Merino", "Cotton", "Running"), "tee"),
    Kind("clothing", "Beanie", 2400, ("Wool", "Ribbed", "Fleece"), "hat"),
    Kind("camping", "Tent", 24000, ("Two-Person", "Ultralight", "Family"), "shelter"),
    Kind("camping", "Backpack", 11000, ("Hiking", "Waterproof", "Travel"), "rucksack"),
    Kind("camping", "Lantern", 3800, ("Rechargeable", "Solar", "Storm"), "lamp"),
    Kind("kitchen", "Mug", 1700, ("Enamel", "Insulated", "Coffee"), "gift"),
    Kind("kitchen", "Kettle", 4200, ("Steel", "Whistling", "Camping"), "teapot"),
    Kind("kitchen", "Water Bottle", 2800, ("Insulated", "Steel", "Wide-Mouth"), "flask"),
    Kind("tech", "Headphones", 12000, ("Wireless", "Noise-Cancelling", "Folding"), "headset"),
    Kind("tech", "Watch", 19000, ("GPS", "Solar", "Running"), "fitness tracker"),
    Kind("tech", "Camera", 28000, ("Waterproof", "Compact", "Travel"), "photography"),
)
CATEGORIES = tuple(dict.fromkeys(kind.category for kind in KINDS))
COLOURS = {
    "Red": "#c8473a",
    "Orange": "#e07f35",
    "Yellow": "#e3b23c",
    "Green": "#4c8460",
    "Teal": "#2f8f94",
    "Blue": "#3f6fb0",
    "Purple": "#7d5a9b",
    "Grey": "#69727c",
}
_BRANDS = ("Norvane", "Kestrow", "Tarnwick", "Oakhollow", "Veldmark", "Brisko")
_LINES = ("Ridge", "Summit", "Drift", "Fjord", "Meadow", "Canyon", "Harbour", "Aspen")


def _generate(rng: random.Random) -> dict[Product, list[Offer]]:
    offers: dict[Product, list[Offer]] = {}
    for kind in KINDS:
        for n, (style, colour) in enumerate(rng.sample(list(pairs(kind.styles, COLOURS)), 16)):
            name = f"{rng.choice(_LINES)} {style} {kind.name}"
            rated = round(rng.uniform(3.7, 4.9), 1), int(10 ** rng.uniform(1, 3.2))
            product = Product(f"p{len(offers) + 1}", kind, rng.choice(_BRANDS), name, colour, *rated)
            dollars = kind.usual_cents / 100 * rng.uniform(0.7, 1.3)
            listed = [
                Offer(
                    id=f"{product.id}-{seller.id}",
                    product=product,
                    seller=seller,
                    price_cents=round(dollars * rng.uniform(0.95, 1.05)) * 100 - 1,
                    bid_cents=rng.randint(40, 65),
                    keywords=(kind.name, kind.synonym) if n < 3 else (),
                )
                for seller in rng.sample(SELLERS, rng.choice((1, 1, 2, 3)))
            ]
            offers[product] = sorted(listed, key=lambda offer: offer.price_cents)
    return offers


OFFERS_OF = _generate(random.Random(7))  # cheapest first
OFFERS = {offer.id: offer for offers in OFFERS_OF.values() for offer in offers}
POPULAR = sorted((offers[0] for offers in OFFERS_OF.values()), key=lambda offer: -offer.product.ratings)


def in_category(category: str) -> list[Offer]:
    return [offer for offer in POPULAR if offer.product.kind.category == category]


def search(query: str) -> list[Offer]:
    """The unpaid results: the products that have the most of the query's words."""
    wanted = _words(query)
    shared = [len(wanted & _words(f"{o.product.title} {o.product.kind.synonym}")) for o in POPULAR]
    most = max(1, *shared)
    return [offer for offer, count in zip(POPULAR, shared, strict=True) if count == most]


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"\w+", text.lower())}
