"""Write products.csv and clicks.csv for docs/tutorial.md: a made-up shop, and its week until yesterday."""

import argparse
import csv
import random
from datetime import UTC, datetime, timedelta
from itertools import product

KINDS = {
    "shoes": ["Hiking Boots", "Rain Boots", "Running Shoes", "Sandals"],
    "bags": ["Backpack", "Tote Bag", "Suitcase", "Wallet"],
    "garden": ["Watering Can", "Plant Pot", "Deck Chair", "Hose"],
    "toys": ["Kite", "Toy Train", "Yo-Yo", "Toy Robot"],
    "kitchen": ["Kettle", "Coffee Mug", "Frying Pan", "Toaster"],
}
COLOURS = ["Red", "Blue", "Green", "Black", "Yellow"]
SELLERS = ["alder", "birch", "cedar"]
VISITORS, ROWS = 200, 6000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shop_url", help="where the products' pages are")
shop_url = parser.parse_args().shop_url

rng = random.Random(0)
categories = {}
with open("products.csv", "w", newline="") as file:
    products = csv.writer(file)
    products.writerow(["SKU", "Title", "Category", "Advertiser", "Campaign", "Bid", "Landing URL"])
    for category, kinds in KINDS.items():
        for kind, colour in product(kinds, COLOURS):
            sku, seller, bid = f"{len(categories):04d}", rng.choice(SELLERS), f"{rng.uniform(0.4, 0.6):.2f}"
            categories[sku] = category
            url = f"{shop_url}/product/{sku}"
            products.writerow([sku, f"{colour} {kind}", category, seller, f"{seller}-1", bid, url])

visitors = [(f"v{n}", list(KINDS)[n % len(KINDS)]) for n in range(VISITORS)]
end = datetime.now(UTC) - timedelta(days=1)
with open("clicks.csv", "w", newline="") as file:
    log = csv.writer(file)
    log.writerow(["Shown at", "Visitor", "SKU", "Clicked"])
    for _ in range(ROWS):
        sku, (visitor, favourite) = rng.choice(list(categories)), rng.choice(visitors)
        shown_at = end - timedelta(days=6 * rng.random())
        clicked = rng.random() < (0.6 if categories[sku] == favourite else 0.05)
        log.writerow([f"{shown_at:%Y-%m-%d %H:%M:%S}", visitor, sku, int(clicked)])
