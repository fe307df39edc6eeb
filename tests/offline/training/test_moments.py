import numpy as np
import pyarrow as pa

from adloom.offline.training.moments import TRENDING, MomentReader
from tests.archives import MINUTE, T, archive_ads, archive_events, click, import_rows, logged_ad, new_project


def test_a_moment_has_the_ads_and_the_counts_of_its_time(tmp_path):
    settings = new_project(tmp_path)
    import_rows(settings, "ads", [logged_ad("old", 0), logged_ad("ends", 0, ends_at=T + 25 * MINUTE)])
    edits = [
        logged_ad("old", T + 5 * MINUTE, status="paused"),
        logged_ad("late", T + 15 * MINUTE),
        logged_ad("late", T + 16 * MINUTE, bid_micros=5),
        logged_ad("old", T + 25 * MINUTE),
        logged_ad("late", T + 26 * MINUTE, status="deleted"),
    ]
    archive_ads(settings, edits)
    archive_events(settings, 0, [click(T + minutes * MINUTE, ad_id="old") for minutes in (1, 2, 19)])
    ads = pa.table({"ad_id": ["old", "ends", "late", "unlisted"], "first_row_at": [T + 20 * MINUTE] * 4})
    moments = MomentReader(settings, []).read(T + MINUTE * np.array([0, 10, 20, 30]), ads)
    assert moments.of_click.tolist() == [0, 1, 2, 3]
    assert moments.present.T.tolist() == [[1, 0, 0, 1], [1, 1, 1, 0], [0, 0, 1, 0], [0, 0, 1, 1]]
    assert moments.values[TRENDING["15m"].id][:, 0].tolist() == [0, 2, 1, 1]
