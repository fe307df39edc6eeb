from benchmarks.harness import report


def test_a_section_with_nothing_in_it_has_no_heading(capsys):
    report({"checks": 3}, {}, as_json=False)
    assert capsys.readouterr().out.endswith("figures\n  checks: 3\n")
