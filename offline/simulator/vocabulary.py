"""The words of the simulated marketplace."""

from adloom.schemas.attributes import Attributes

ATTRIBUTES = Attributes(
    ad={"category": "string", "brand": "string", "tags": "string[]", "price": "float"},
    context={
        "country": "string",
        "device": "string",
        "placement": "string",
        "age": "int",
        "segments": "string[]",
    },
)

# Each category, with the audience segment of those who have a lasting interest in it.
_AUDIENCES = {
    "running": "runner",
    "cycling": "cyclist",
    "cooking": "cook",
    "gaming": "gamer",
    "travel": "traveller",
    "books": "reader",
    "music": "musician",
    "garden": "gardener",
    "pets": "pet-owner",
    "toys": "parent",
    "cameras": "photographer",
    "cars": "driver",
}
CATEGORIES = list(_AUDIENCES)
SEGMENTS = [*_AUDIENCES.values(), "staff"]
STAFF = SEGMENTS.index("staff")
BRANDS_PER_CATEGORY = 6
BRANDS = [f"{category}-{letter}" for category in CATEGORIES for letter in "abcdef"]
TAGS = ["sale", "new", "premium", "eco", "handmade", "vintage", "gift", "bundle", "local", "compact"]
COUNTRIES = ["US", "DE", "GB", "FR", "IN", "BR", "JP", "CA", "ES", "NL"]
DEVICES = ["phone", "desktop", "tablet"]
PLACEMENTS = ["home", "search", "product"]
