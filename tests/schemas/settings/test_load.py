import pytest

from adloom.schemas.errors import UsageError
from adloom.schemas.settings import load_settings

FILE = 'data_dir = "données"\n\n[kafka]\nprefix = "file."\n\n[attributes.ad]\ntags = "string[]"\n'


def write(folder, text):
    (folder / "adloom.toml").write_text(text, encoding="utf-8")
    return folder


def test_every_setting_has_a_default(tmp_path):
    settings = load_settings(tmp_path)
    assert settings.data_location == str(tmp_path / "data")
    assert settings.retrieval.k == 200


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    write(tmp_path, FILE)
    assert load_settings(tmp_path).kafka.prefix == "file."
    monkeypatch.setenv("ADLOOM_KAFKA_PREFIX", "env.")
    monkeypatch.setenv("ADLOOM_RANK_ON", "click, like")
    assert load_settings(tmp_path).kafka.prefix == "env."
    assert load_settings(tmp_path).rank_on == ("click", "like")
    assert load_settings(tmp_path, {"kafka.prefix": "flag."}).kafka.prefix == "flag."


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    expected = load_settings(write(tmp_path, FILE))
    (tmp_path / "adloom.toml").write_bytes(FILE.replace("\n", line_end).encode(encoding))
    assert load_settings(tmp_path) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[kafka]\nbroker = "x"', "unknown setting 'kafka.broker'; did you mean 'kafka.brokers'"),
        ('brokers = "x"', "did you mean 'kafka.brokers'"),
        ("[Kafka]", "did you mean 'kafka'"),
        ('[attributes.ad]\nsize = "integer"', "'integer' is not a type"),
        ('[attributes.ad]\n"a b" = "int"', "'a b' is not a valid name"),
        ('[worker]\ndeadline = "soon"', "worker.deadline: 'soon' is not a duration"),
        ("data_dir = \u201cdata\u201d", "plain quote"),
    ],
)
def test_a_mistake_names_the_place_and_the_cure(tmp_path, text, message):
    with pytest.raises(UsageError, match=r"adloom\.toml") as error:
        load_settings(write(tmp_path, text))
    assert message in str(error.value)


def test_settings_that_disagree_are_blamed_on_where_they_came_from(tmp_path):
    dates = {"training.validation_from": "2024-02-01", "training.test_from": "2024-01-01"}
    with pytest.raises(UsageError, match=r"^the call: .*must be before test_from"):
        load_settings(tmp_path, dates)


def test_an_unknown_variable_is_a_warning_and_a_bad_one_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ADLOOM_KAFKA_BROKER", "x")
    load_settings(tmp_path)
    assert "did you mean 'ADLOOM_KAFKA_BROKERS'" in caplog.text
    monkeypatch.setenv("ADLOOM_HTTP_PORT", "many")
    with pytest.raises(UsageError, match="ADLOOM_HTTP_PORT"):
        load_settings(tmp_path)
