import sys

import pytest

from benchmarks.faults.scenario import run_scenario


@pytest.mark.skipif(sys.platform != "linux", reason="Filling data_dir needs Linux's prlimit.")
def test_one_fault_of_each_kind_loses_and_doubles_nothing(kafka_jars, tmp_path):
    outcome = run_scenario(tmp_path, faults=8, seed=0, session_s=3)
    assert len(outcome.recovery_s) == 8
    assert set(outcome.wrong.values()) == {0}, outcome.wrong
    for compared in (
        "events",
        "repeated_events",
        "dead_letters",
        "requests",
        "feature_values",
        "campaigns",
        "billed_micros",
    ):
        assert outcome.checked[compared] > 0
