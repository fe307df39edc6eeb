from adloom.schemas.settings import load_settings
from adloom.storage.data_dir import Storage
from adloom.storage.releases import Releases
from adloom.streams.settings_warnings import settings_warnings


def test_a_missing_key_is_named(tmp_path):
    (warning,) = settings_warnings(load_settings(tmp_path))
    assert "nothing is charged" in warning


def test_only_attributes_that_were_removed_or_retyped_are_named(tmp_path):
    def declaring(**context):
        return load_settings(tmp_path, {"auction.key": "k" * 64, "attributes.context": context})

    before = declaring(age="int", country="string", segments="string[]")
    Releases(Storage(before)).record_settings(before)
    found = settings_warnings(declaring(age="string", country="string", city="string"))
    assert [warning.partition(". ")[0] for warning in found] == [
        "attributes.context.age was int and is now string",
        "attributes.context.segments was string[] and is now not declared",
    ]
