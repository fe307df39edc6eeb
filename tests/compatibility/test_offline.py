"""Today's commands open each release's project, and print what that release printed."""

import pytest

from tests.compatibility.product import adloom
from tests.compatibility.stored import copy_project, differences, expected


@pytest.mark.parametrize("without", [(), ("snapshots",)], ids=["snapshot", "no-snapshot"])
@pytest.mark.parametrize("subject", ["features", "models", "explain", "sql", "replay"])
def test_commands_print_what_the_release_printed(release, subject, without, tmp_path):
    project = copy_project(release, tmp_path / "project", without)
    commands = expected(release)["commands"][subject]
    assert commands
    if (release, subject) == ("c12fbf5", "replay"):
        # It dropped the recording's click, whose made id was also that of another user's archived one.
        recording = project / "recording.jsonl"
        lines = recording.read_text().splitlines(keepends=True)
        recording.write_text("".join(line for line in lines if '"topic": "events"' not in line))
    for command in commands:
        found = adloom(project, *command["arguments"])
        assert differences(command["output"], found)[:10] == [], command["arguments"]


def test_a_stored_model_is_evaluated_and_its_retriever_kept_beside_a_new_ranker(release, tmp_path):
    project = copy_project(release, tmp_path / "project")
    evaluated = adloom(project, "evaluate", "--json")
    trained = adloom(project, "train", "--only", "ranker", "--json")
    assert evaluated["ranking"]["auc"] > 0.5
    assert trained["gate_shares"].keys() == evaluated["gate_shares"].keys() and list(trained["curves"]) == [
        "ranker"
    ]


def test_the_stored_project_has_limits_that_bind(release):
    commands = expected(release)["commands"]
    (spend,) = [each["output"] for each in commands["sql"] if " FROM spend " in each["arguments"][1]]
    assert any(0 < row["billed_micros"] < row["charged_micros"] for row in spend)
    assert {"budget", "cap"} <= {each["output"]["stage"] for each in commands["explain"]}


@pytest.mark.parametrize(
    ("model", "change", "is_same"),
    [
        ("v1", {"new_field": 1}, True),
        ("v1", {"p_click": 0.1000001, "ecpm_micros": 100_000_100}, True),
        ("v1", {"p_click": 0.101}, False),
        ("v1", {"price_micros": 1_000_001}, False),
        ("v1", {"ads": ["b", "a"]}, False),
        ("v1", {"ads": ["a"]}, False),
        ("v1", {"features": {}}, False),
        ("v1", {"features": {"ad_ctr": 0.2500001}}, False),
        ("baseline", {"ecpm_micros": 100_000_001}, False),
    ],
)
def test_only_a_models_scores_may_move_and_only_a_little(model, change, is_same):
    recorded = {"model_version": model, "p_click": 0.1, "ecpm_micros": 10**8, "price_micros": 10**6}
    recorded |= {"ads": ["a", "b"], "features": {"ad_ctr": 0.25}}
    assert (differences(recorded, recorded | change) == []) == is_same
