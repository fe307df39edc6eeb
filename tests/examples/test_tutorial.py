import csv
import json
import shutil

from tests.examples.pages import ROOT, output_of, run_page
from tests.needs import require_program


def test_the_tutorial_ends_with_ads_that_the_visitor_likes(real_kafka, kafka_settings, tmp_path):
    require_program("curl")
    shutil.copytree(ROOT / "examples/tutorial", tmp_path / "examples/tutorial")
    printed = run_page((ROOT / "docs/tutorial.md").read_text(), tmp_path, kafka_settings)

    suggested = output_of(printed, "--suggest")
    assert 'ad_id = "SKU"' in suggested
    assert '# timestamp = "COLUMN"  # needed' in suggested
    assert "6,000 imported, 0 repeated, 0 refused" in output_of(printed, "--mapping")

    result = json.loads(output_of(printed, "curl"))
    with (tmp_path / "store/products.csv").open() as products:
        category = {row["SKU"]: row["Category"] for row in csv.DictReader(products)}
    assert result["model_version"] != "baseline"
    assert [category[ad["ad_id"]] for ad in result["ads"]] == ["shoes"] * 3

    (shown,) = json.loads(output_of(printed, "adloom report").removesuffix("report.html\n"))
    assert (shown["ad__category"], shown["clicked"], shown["p_click"] > 0.2) == ("shoes", True, True)
    assert result["model_version"] in (tmp_path / "store/report.html").read_text()
