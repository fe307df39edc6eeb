import pytest

from adloom.offline.importing.files.messages import mapped_files
from adloom.offline.importing.staging import source_of

MAPPING = """
time.unit = "s"
columns = { user_id = "who", timestamp = "at", position = { value = 1 } }
attributes.country = { column = "market", split = "/", item = 1, values = { Germany = "DE" } }
labels.conversion = "bought"
"""


@pytest.mark.parametrize(
    ("kind", "header", "mapping", "digest"),
    [
        ("ads", "id,bid,category", "", "f80f663d8130ef249db3cc35ebd4945e"),
        ("events", "user,item,date,time,is_click,country", "", "57b6c52121a771af9f14e7ee33264e07"),
        ("events", "who,ad_id,at,market,bought", MAPPING, "88e6554ef8099d7c8fc41c60ff022da3"),
    ],
    ids=["usual ads", "usual events", "mapped events"],
)
def test_a_mapping_keeps_the_digest_that_stored_imports_know_it_by(
    tmp_path, attributes, kind, header, mapping, digest
):
    (tmp_path / "rows.csv").write_text(header + "\n")
    (tmp_path / "mapping.toml").write_text(mapping)
    files = mapped_files(tmp_path / "rows.csv", kind, attributes, tmp_path / "mapping.toml")
    assert [source_of(file)[0].mapping for file in files] == [digest]
