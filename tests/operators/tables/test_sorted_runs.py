import numpy as np

from adloom.operators.tables import sorted_runs
from adloom.operators.tables.sorted_runs import SortedRuns


def test_rows_are_removed_in_steps_while_others_come_and_merge(monkeypatch):
    monkeypatch.setattr(sorted_runs, "_LARGEST_RUN", 64)
    pick, runs = np.random.default_rng(0), SortedRuns(2)
    for _ in range(60):
        runs.add(pick.integers(0, 9, (2, 11)))
    before, added, removed = runs.rows(), [], []
    for rows in runs.removing(lambda run: np.flatnonzero(run[0] < 3)):
        removed.append(rows)
        added.append(pick.integers(3, 9, (2, 20)))
        runs.add(added[-1])
    assert len(removed) > 3 and np.hstack(removed).shape[1] == (before[0] < 3).sum()
    expected = np.hstack([before[:, before[0] >= 3], *added])
    assert sorted(runs.rows().T.tolist()) == sorted(expected.T.tolist())
