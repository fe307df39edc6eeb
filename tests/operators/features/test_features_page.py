import re
from pathlib import Path

from adloom.storage.definitions import load_features
from tests.operators.features.feature_helpers import ATTRIBUTES, engine_of, event_table, query_table


def test_the_manuals_example_gives_what_it_says(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "features.md").read_text()
    (tmp_path / "features.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    definitions = load_features(tmp_path / "features.py", ATTRIBUTES)
    assert [each.error for each in definitions] == [None] * 9

    engine, ids = engine_of(*(each.graph for each in definitions)), {d.name: d.graph.id for d in definitions}
    engine.fold(event_table([{"ad__tags": ["x", "y"]}, {"ad__tags": ["y"], "ad_id": "b"}]))
    asked = query_table([{"ad__tags": ["x", "y", "z"], "context__age": 30}])
    (row,) = engine.values(asked, list(ids.values())).rows(ids)
    expected = {"ad_ctr_7d": 0.1, "recent_clicks": ["b", "a"], "clicked_before": True}
    assert row.items() >= (expected | {"best_tag_clicks_1d": 2, "adult_age_band": 1}).items()
