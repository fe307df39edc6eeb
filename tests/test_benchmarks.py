from adloom.schemas.settings import Settings
from benchmarks import decisions
from benchmarks.harness import report


def test_a_section_with_nothing_in_it_has_no_heading(capsys):
    report({"checks": 3}, {}, as_json=False)
    assert capsys.readouterr().out.endswith("figures\n  checks: 3\n")


def test_the_marketplace_is_timed_beside_a_plain_recommender():
    timed = decisions.overhead(Settings(), None, ads=500, impressions=500, turns=1)
    assert timed["with_ms"] > 0 and timed["without_ms"] > 0 and timed["ads_capped_per_request"] > 0
