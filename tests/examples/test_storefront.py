"""The storefront in a real browser, started by its one command."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from adloom.streams.local.processes import Child
from examples.storefront.catalogue import OFFERS
from tests.examples.pages import ROOT, wait_until
from tests.needs import require_program

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_S = 30

expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture(scope="module")
def browser():
    require_program("chromium")
    flags = CHROMIUM_FLAGS + (["--no-sandbox"] if os.geteuid() == 0 else [])
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture(scope="module")
def shop(kafka_jars, tmp_path_factory):
    log = tmp_path_factory.mktemp("storefront") / "stdout"
    command = [sys.executable, "-m", "examples.storefront"]
    with log.open("w") as sink, Child(command, cwd=ROOT, stdout=sink) as child:
        wait_until(
            lambda: "is open at" in log.read_text(), child, timeout_s=900
        )  # kernels may need compiling
        url, project = (
            re.search(rf"{words} (\S+)", log.read_text())[1] for words in ("open at", "project is")
        )
        yield SimpleNamespace(url=url, project=project)
        assert child.stop() == 0
    assert not Path(project).exists()


@pytest.fixture
def page(browser, shop):
    with browser.new_context(base_url=shop.url) as context:
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
        assert errors == []


def search(page, query):
    page.goto("/sellers")  # it has no ads, whose impressions would move the ranking
    page.get_by_role("searchbox").fill(query)
    page.get_by_role("button", name="Search").click()
    page.wait_for_url("**/search?*")


def slots(page):
    return page.get_by_role("region", name="Sponsored").get_by_role("link")


def sponsored_offers(page):
    """On a busy machine the shop gives up on ads, so this reloads until it has some."""
    deadline = time.monotonic() + PATIENCE_S
    while not slots(page).count():
        assert time.monotonic() < deadline, f"{page.url} has no ads"
        page.reload()
    return [OFFERS[slot.get_attribute("data-ad")] for slot in slots(page).all()]


def dollars(text):
    return float(re.search(r"\$([\d.]+)", text)[1])


def test_a_click_charges_the_seller_lifts_the_ad_and_is_credited_with_the_purchase(page, shop):
    search(page, "hiking boots")
    offers = sponsored_offers(page)
    assert [offer.product.kind.name for offer in offers] == ["Hiking Boots"] * 4
    expect(page.locator(".strip [data-spend]")).to_have_text("$0.00")
    clicked, price = offers[-1], dollars(slots(page).last.locator(".auction").inner_text())

    slots(page).last.click()
    expect(page).to_have_url(shop.url + clicked.path)
    expect(page.get_by_role("heading", level=1)).to_contain_text(clicked.product.name)
    spend = page.locator(f"[data-spend={clicked.seller.id}]")
    expect(spend).to_have_text(re.compile(r"\$(?!0\.00)"))
    assert dollars(spend.inner_text()) == pytest.approx(price, abs=0.011)  # each is rounded to cents

    page.go_back()
    assert clicked in sponsored_offers(page)[:-1]

    page.goto(clicked.path)
    page.get_by_role("button", name="Buy now").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Thank you for your order")
    sql = "SELECT ad_id, query, value, decision_status FROM events WHERE type = 'conversion'"
    command = [sys.executable, "-m", "adloom.cli", "sql", "--live", "--json", "-C", shop.project, sql]
    deadline = time.monotonic() + PATIENCE_S
    while not (sales := json.loads(subprocess.check_output(command, timeout=120))):
        assert time.monotonic() < deadline, "The purchase did not reach the log"
    value = pytest.approx(clicked.price_cents / 100)
    assert sales == [
        {"ad_id": clicked.id, "query": "hiking boots", "value": value, "decision_status": "valid"}
    ]


def test_a_category_page_has_only_its_own_ads(page):
    page.goto("/sellers")
    page.get_by_role("navigation").get_by_role("link", name="Kitchen").click()
    page.wait_for_url("**/category/kitchen")
    assert [offer.product.kind.category for offer in sponsored_offers(page)] == ["kitchen"] * 4
    expect(page.locator(".results .card")).to_have_count(48)


def test_a_keyword_finds_ads_whose_titles_lack_it(page):
    search(page, "sneakers")
    assert {offer.product.kind.name for offer in sponsored_offers(page)} == {"Running Shoes"}


@pytest.mark.parametrize(
    ("path", "has_ads"),
    [
        ("/", True),
        ("/search?q=rain+jacket", True),
        ("/search?" + urlencode({"q": "w" * 100}), False),
        ("/category/tech", True),
        (list(OFFERS.values())[-1].path, True),
        ("/sellers", False),
    ],
    ids=["home", "search", "long query", "category", "product", "sellers"],
)
def test_a_phone_needs_no_sideways_scrolling(page, path, has_ads):
    page.set_viewport_size({"width": 320, "height": 700})
    assert page.goto(path).ok
    if has_ads:
        assert sponsored_offers(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    expect(page.get_by_role("navigation").get_by_role("link").last).to_be_in_viewport(ratio=0.99)


def test_html_in_a_query_stays_text(page):
    query = '"></title><b id="injected">{tent}</b> &amp;'
    search(page, query)
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Results for “{query}”")
    expect(page.get_by_role("searchbox")).to_have_value(query)
    assert query in page.title()
    assert page.locator("#injected").count() == 0
