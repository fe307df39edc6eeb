"""Write products.csv and clicks.csv for docs/tutorial.md: a week of a made-up shop, up to an hour ago."""

import csv
import random
from datetime import UTC, datetime, timedelta

CATEGORIES = ["shoes", "books", "garden", "games", "kitchen"]
PRODUCTS, VISITORS, ROWS = 100, 200, 6000

rng = random.Random(0)
products = [(f"{n:04d}", rng.choice(CATEGORIES), round(rng.uniform(0.4, 0.6), 2)) for n in range(PRODUCTS)]
visitors = [(f"v{n}", CATEGORIES[n % len(CATEGORIES)]) for n in range(VISITORS)]
end = datetime.now(UTC) - timedelta(hours=1)

with open("products.csv", "w", newline="") as file:
    csv.writer(file).writerows([("SKU", "Category", "Bid"), *products])

with open("clicks.csv", "w", newline="") as file:
    log = csv.writer(file)
    log.writerow(["Shown at", "Visitor", "SKU", "Country", "Clicked"])
    for _ in range(ROWS):
        (sku, category, _), (visitor, favourite) = rng.choice(products), rng.choice(visitors)
        shown_at = end - timedelta(days=7 * rng.random())
        clicked = rng.random() < (0.6 if category == favourite else 0.05)
        log.writerow([f"{shown_at:%Y-%m-%d %H:%M:%S}", visitor, sku, rng.choice(["DE", "FR"]), int(clicked)])
