import sys

import pytest

from adloom.schemas.errors import UsageError
from adloom.schemas.settings import load_settings
from adloom.storage.definitions import load_features, written_features

HEAD = """from adloom.operators.features import ad, context, event, events, feature, user
clicks = events.where(event.type == "click")
"""


def counter(name, window="1h", source="clicks"):
    return f"@feature\ndef {name}():\n    return {source}.by(user.id).count(window={window!r})\n"


@pytest.fixture
def load(tmp_path, attributes):
    def load(**files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_bytes(text if isinstance(text, bytes) else text.encode())
        return {definition.name: definition for definition in load_features(tmp_path, attributes)}

    return load


def sound(definitions):
    return [name for name, definition in definitions.items() if definition.graph]


def test_a_definition_that_raises_fails_alone(load):
    found = load(main=HEAD + counter("a") + "@feature\ndef bad():\n    return 1 / 0\n" + counter("b"))
    assert sound(found) == ["a", "b"]
    assert "'bad'" in found["bad"].error and "main.py:8" in found["bad"].error


@pytest.mark.parametrize("text", ["def broken(:\n", "return 1\n", b"x = '\xff'\n", b"x = 1\0\n"])
def test_a_file_that_is_not_python_fails_alone(load, text):
    found = load(broken=text, good=HEAD + counter("a"))
    assert sound(found) == ["a"]
    assert "broken.py" in found["broken.py"].error


@pytest.mark.parametrize("statement", ["import no_such_module", "raise SystemExit(3)", "x = {}['k']"])
def test_a_statement_that_raises_does_not_stop_the_features_after_it(load, statement):
    found = load(main=HEAD + statement + "\n" + counter("a"))
    assert sound(found) == ["a"]
    assert "main.py:3" in found["main.py:3"].error


def test_a_failed_assignment_does_not_leave_the_older_value_in_use(load):
    found = load(main=HEAD + counter("before") + "clicks = clicks.wher(event.value > 0)\n" + counter("after"))
    assert sound(found) == ["before"]
    assert "clicks" in found["after"].error


def test_a_family_made_in_a_loop(load):
    loop = 'for w in ("1h", "7d", "168h"):\n    feature(clicks.by(ad.id).count(window=w), name=f"n_{w}")\n'
    found = load(main=HEAD + loop)
    assert sound(found) == ["n_1h", "n_7d", "n_168h"]
    assert found["n_1h"].graph.id != found["n_7d"].graph.id == found["n_168h"].graph.id


def test_two_meanings_of_one_name_are_refused_with_both_places(load):
    found = load(one=HEAD + counter("a") + counter("b"), two=HEAD + counter("a", "2h"))
    assert sound(found) == ["b"]
    assert "one.py:3" in found["a"].error and "two.py:3" in found["a"].error


def test_files_import_their_neighbours_and_an_edit_is_seen(load):
    user_of_base = "from base import *\n@feature\ndef doubled():\n    return a * 2\n"
    first = load(base=HEAD + counter("a", "1h"), more=user_of_base)
    second = load(base=HEAD + counter("a", "2h"))
    assert sound(first) == sound(second) == ["a", "doubled"]
    assert first["doubled"].graph.id != second["doubled"].graph.id
    assert "base" not in sys.modules


def test_future_imports_dataclasses_and_prints(load, capsys):
    text = "from __future__ import annotations\nimport dataclasses\n"
    text += "@dataclasses.dataclass\nclass C:\n    x: Later\n"
    found = load(main=text + "print('hello')\n" + HEAD + counter("a"))
    assert list(found) == sound(found) == ["a"]
    assert capsys.readouterr().out == ""


def test_only_a_file_that_the_project_names_must_exist(tmp_path):
    assert written_features(load_settings(tmp_path)) == []
    with pytest.raises(UsageError, match=r"mine\.py"):
        written_features(load_settings(tmp_path, {"features": "mine.py"}))
