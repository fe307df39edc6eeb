import csv
import json
import shutil

from tests.examples.pages import ROOT, output_of, run_page
from tests.needs import require_program


def test_the_tutorial_charges_a_click_and_then_trains(real_kafka, kafka_settings, tmp_path):
    require_program("curl")
    shutil.copytree(ROOT / "examples/tutorial", tmp_path / "examples/tutorial")
    text = (ROOT / "docs/tutorial.md").read_text()
    printed = run_page(text, tmp_path, kafka_settings)
    with (tmp_path / "store/products.csv").open() as file:
        products = {row["SKU"]: row for row in csv.DictReader(file)}
    assert ",".join(list(products["0000"].values())[:-1]) in text

    found = json.loads(output_of(printed, '"red boot"'))["ads"]
    assert {products[ad["ad_id"]]["Title"] for ad in found} == {"Red Hiking Boots", "Red Rain Boots"}

    landed_on = output_of(printed, "/t/click/")
    (product,) = (row for row in products.values() if row["Title"] == landed_on)
    (click,) = json.loads(output_of(printed, "WHERE clicked"))
    assert (click["query"], click["ad__title"], click["price_micros"] > 0) == ("boots", landed_on, True)
    spend = json.loads("{" + output_of(printed, '"spend"') + "}")["spend"]
    assert {name: micros for name, micros in spend.items() if micros} == {
        product["Campaign"]: click["price_micros"]
    }

    assert "6,000 imported, 0 repeated, 0 refused" in output_of(printed, "--mapping")
    result = json.loads(output_of(printed, '"v104"'))
    liked = [products[ad["ad_id"]] for ad in result["ads"]]
    assert [(row["Category"], row["Title"].split()[0]) for row in liked] == [("kitchen", "Red")] * 3
    assert result["model_version"] in (tmp_path / "store/report.html").read_text()
