"""`forget` with no broker."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from typer.testing import CliRunner

from adloom.cli.main import app
from adloom.models.training import fitting
from adloom.offline.analysis.sql import connect
from adloom.offline.erasure import forget, forgetting
from adloom.offline.features.lifecycle import release_features
from adloom.offline.importing import import_files
from adloom.offline.training import release_model, train
from adloom.offline.training.labels import Labels
from adloom.operators.features.graph import Graph
from adloom.operators.state import State
from adloom.operators.tasks import run_now
from adloom.schemas.errors import UsageError
from adloom.schemas.messages import Positions
from adloom.schemas.settings import load_settings
from adloom.schemas.times import DAY_MS
from adloom.storage.archive import Archive
from adloom.storage.archive.compaction import compact
from adloom.storage.archive.gaps import note
from adloom.storage.audit import audit
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import ErasureList
from adloom.storage.history import History
from adloom.storage.models import ModelStore
from adloom.storage.releases import Releases
from adloom.storage.shadow_scores import ScoreWriter
from adloom.storage.snapshots import Header, keep_base, read_snapshots, write_snapshot
from adloom.streams.playback.replay import Replay
from tests.archives import T, archive_ads, archive_events, click, logged_ad, new_project
from tests.compatibility.stored import copy_project
from tests.offline.erasure.searching import places, traces
from tests.operators.features.feature_helpers import ask

VICTIM, OTHER = "victim-7f3a", "other-1"
FEATURES = {
    "own": "clicks.by(user.id).count()",
    "own_category": "clicks.by(user.id, ad.category).count()",
    "own_country": "clicks.by(user.id, context.country).count(window='1h')",
    "ad_clicks": "clicks.by(ad.id).count()",
    "ad_users": "clicks.by(ad.id).distinct(user.id)",
}
BESIDE = ["x", "de", "only-here"]


def rows(settings, query):
    with connect(settings) as connection:
        return connection.sql(query).fetchall()


def graphs_of(settings):
    return {name: Graph.from_json(each) for name, each in Releases(Storage(settings)).features().items()}


def take_snapshot(settings, positions):
    state, history = State(settings, graphs_of(settings)), History(Storage(settings), settings.attributes)
    for batch in history.between(Positions(), positions):
        state.fold(batch.kind, batch.table)
    state.evict(T + 10 * 60_000)
    header = Header(log_uuid="log", positions=positions, timestamp=now_ms())
    return lambda: write_snapshot(Storage(settings), header, run_now(state.snapshot()))


@pytest.fixture
def settings(tmp_path, no_broker):
    """Three files of events, of which the first is two days older, and a snapshot that is the base too."""
    new_project(tmp_path, **FEATURES)
    settings = load_settings(tmp_path, no_broker)
    assert release_features(settings).ok
    archive_ads(settings, [logged_ad("a", T, ad__category="x")])
    times = [T - 2 * DAY_MS] * 2 + [T, T, T + 1, T + 1]
    events = [
        click(time, user_id=user_id, ad__category="x", context__country="de")
        for time, user_id in zip(times, [VICTIM, OTHER] * 3, strict=True)
    ]
    events[4]["context__country"] = "only-here"
    archive_events(settings, 0, events, per_file=2)
    take_snapshot(settings, Positions(1, (6,)))()
    keep_base(Storage(settings))
    return settings


def test_the_base_is_edited_once_its_events_have_expired(settings, monkeypatch):
    storage = Storage(settings)
    note(storage, "events", "starts", {0: 2})
    storage.delete(Archive(storage).files("events")[0].path)
    receipt = forget(settings, [VICTIM])
    assert receipt.rewritten == {"events": 2, "snapshots": 2}
    assert traces(settings, VICTIM, BESIDE) == set() and audit(Archive(storage)).problems == []
    unseen, too_many = (each.what for each in receipt.remains if each.where == "snapshots")
    assert unseen.startswith("in own_country, entries")
    assert too_many.startswith("in own_category, own_country, all") and "100,000,000,000" in too_many

    graphs, (_, base) = graphs_of(settings), read_snapshots(storage)
    features = State(settings, graphs, snapshot=base.arrays).features
    asked = {"timestamp": T + 10 * 60_000, "ad__category": "x", "context__country": "de"}
    for user_id, expected in ((VICTIM, [0, 0, 0, 6, 2]), (OTHER, [3, 3, 2, 6, 2])):
        assert [ask(features, graphs[name], user_id=user_id, **asked) for name in FEATURES] == expected


def test_a_run_that_is_killed_at_any_write_is_finished_by_the_next(settings, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    file = tmp_path / "old.csv"
    file.write_text(f"type,user_id,ad_id,timestamp\nclick,{VICTIM},a,2025-01-01\nclick,{VICTIM},a,never\n")
    import_files(settings, "events", [file])
    ScoreWriter(Storage(settings)).write([(1, "v1", f"page-of-{VICTIM}", T, "a", 0.1, 0.1)])
    shutil.copytree(tmp_path / "data", tmp_path / "saved")
    assert len(places(traces(settings, VICTIM))) == 6
    counts, write = rows(settings, "FROM performance ORDER BY ALL"), Storage.write
    monkeypatch.setattr(forgetting, "_IDLE_DRAFT_S", 0)
    for writes in range(99):
        shutil.rmtree(tmp_path / "data")
        shutil.copytree(tmp_path / "saved", tmp_path / "data")
        left = iter(range(writes))

        def write_or_die(storage, path, *parts, left=left):
            if next(left, None) is None:
                (tmp_path / "data" / f".{'0' * 32}.tmp").write_text(VICTIM)
                raise Killed
            write(storage, path, *parts)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(Storage, "write", write_or_die)
                forget(settings, [VICTIM])
            break
        except Killed:
            assert audit(Archive(Storage(settings))).problems == []
            assert forget(settings, [VICTIM]).already_erased == (writes > 1)
            assert traces(settings, VICTIM, BESIDE) == set()
    assert writes == 11 and rows(settings, "FROM performance ORDER BY ALL") == counts
    assert rows(settings, "SELECT count(DISTINCT user_id) FROM events") == [(2,)]
    assert not any(forget(settings, [VICTIM]).rewritten.values())


@pytest.mark.parametrize("writer", ["archive", "compactor", "snapshot", "base", "import", "shadow"])
def test_a_writer_that_forget_overtakes_leaves_nothing(settings, writer, tmp_path, monkeypatch):
    storage, write = Storage(settings), Storage.write
    archive, file = Archive(storage), tmp_path / "old.csv"
    file.write_text(f"type,user_id,ad_id,timestamp\nclick,{VICTIM},a,2025-01-01\nclick,{VICTIM},a,never\n")
    snapshot = take_snapshot(settings, Positions(1, (6,)))
    snapshot()

    def forget_and_write(*arguments):
        monkeypatch.setattr(Storage, "write", write)
        forget(settings, [VICTIM])
        write(*arguments)

    monkeypatch.setattr(Storage, "write", forget_and_write)
    {
        "archive": lambda: archive_events(settings, 1, [click(T, user_id=VICTIM)]),
        "compactor": lambda: list(compact(archive, "events", archive.files("events"), now_ms())),
        "snapshot": snapshot,
        "base": lambda: keep_base(storage),
        "import": lambda: import_files(settings, "events", [file]),
        "shadow": lambda: ScoreWriter(storage).write([(1, "v1", VICTIM, T, "a", 0.1, 0.1)]),
    }[writer]()
    assert Storage.write is write and traces(settings, VICTIM, BESIDE) == set()
    assert [each.is_base for each in read_snapshots(storage)][-1] and audit(archive).problems == []


def test_a_backups_files_are_not_used_and_can_be_erased_with_no_ids(settings, tmp_path):
    shutil.copytree(tmp_path / "data/archive", tmp_path / "backup")
    forget(settings, [VICTIM])
    shutil.copytree(tmp_path / "backup", tmp_path / "data/archive", dirs_exist_ok=True)
    player = Replay(settings, from_history=True, debug=True)
    player.set_time(T + 5)
    player.send_events({"type": "click", "user_id": VICTIM, "ad_id": "a"})
    result = player.rank(user_id=VICTIM)
    assert VICTIM not in json.dumps(result) and result["request"] == {"personalize": False}
    assert [result["ads"][0]["features"][name] for name in ("own", "ad_clicks", "ad_users")] == [0, 7, 2]
    assert forget(settings).rewritten["events"] == 3 and traces(settings, VICTIM) == set()


def test_a_query_warns_until_every_file_is_erased(settings, tmp_path, caplog):
    def warns():
        caplog.clear()
        rows(settings, "FROM spend")
        return "An erasure is unfinished" in caplog.text

    def stop(completed, total):
        raise KeyboardInterrupt

    shutil.copytree(tmp_path / "data/archive", tmp_path / "backup")
    with pytest.raises(KeyboardInterrupt):
        forget(settings, [VICTIM], stop)
    assert warns() and forget(settings, [VICTIM]) and not warns()
    shutil.rmtree(tmp_path / "data/archive")
    shutil.copytree(tmp_path / "backup", tmp_path / "data/archive")
    assert warns() and forget(settings) and not warns()


def test_a_folder_that_is_no_project_gives_no_receipt(tmp_path, no_broker, caplog):
    with pytest.raises(UsageError, match="is empty"):
        forget(load_settings(tmp_path, no_broker), [VICTIM])
    assert not (tmp_path / "data").exists()
    (tmp_path / "adloom.toml").touch()
    receipt = forget(load_settings(tmp_path, no_broker), [VICTIM])
    assert "is empty" in caplog.text and any("had none to open" in each.what for each in receipt.remains)


def test_once_the_key_is_deleted_nothing_ties_an_id_to_its_rows(settings, tmp_path):
    file = tmp_path / "old.csv"
    file.write_text(f"event_id,type,user_id,ad_id,timestamp\n{VICTIM}-1,view,{VICTIM},a,2025-01-01\n")
    import_files(settings, "events", [file])
    receipt, storage = forget(settings, [VICTIM]), Storage(settings)
    ((stand_in,),) = rows(settings, "SELECT user_id FROM events WHERE imported")
    (until,) = [each.until for each in receipt.remains if each.until]
    ErasureList(storage).delete_old_keys(until - 1)
    assert ErasureList(storage).read().stand_in(VICTIM) == stand_in
    ErasureList(storage).delete_old_keys(until + 1)
    assert ErasureList(storage).read().stand_in(VICTIM) != stand_in
    assert import_files(settings, "events", [file]).rows_imported == 0
    assert import_files(settings, "events", [file], replace=True).rows_imported == 1
    assert traces(settings, VICTIM) == set()


def test_a_model_loses_the_user_and_scores_the_others_as_before(tmp_path, no_broker, monkeypatch):
    monkeypatch.setattr(fitting, "MIN_STEPS", 1)
    new_project(tmp_path, who="user.id")
    brief = {"training.retriever.epochs": 1, "training.ranker.epochs": 1, "training.click_window": "1s"}
    settings, users = load_settings(tmp_path, no_broker | brief), [VICTIM, OTHER, "7"]
    pick, file = np.random.default_rng(0), tmp_path / "log.csv"
    lines = [
        f"{T + 9000 * at},{users[at % 3]},{pick.choice(['a', 'b'])},{users[at % 3]},{at % 2}"
        for at in range(300)
    ]
    file.write_text("\n".join(["timestamp,user_id,ad_id,country,click", *lines]))
    import_files(settings, "events", [file])
    release_features(settings)
    release_model(settings, train(settings).version, force=True)
    Storage(settings).write("checkpoints/0123/ranker.safetensors", VICTIM.encode())

    def p_click(user_id):
        player = Replay(settings)
        player.send_ads({"ad_id": "a"})
        return player.rank(user_id=user_id, attributes={"country": user_id})["ads"][0]["p_click"]

    namespaces, before = ("user_id", "context__country"), p_click(OTHER)
    assert "models" in places(traces(settings, VICTIM, namespaces=namespaces))
    receipt = forget(settings, [VICTIM, 7])
    assert receipt.rewritten["model vocabularies"] == receipt.rewritten["training checkpoints"] == 1
    assert traces(settings, VICTIM, namespaces=namespaces) == set()
    assert p_click(OTHER) == before != p_click("unknown")
    assert any(each.where == "model v1" and "weights" in each.what for each in receipt.remains)
    assert any("Vocabularies were not searched" in each.what for each in forget(settings).remains)
    table = ModelStore(Storage(settings)).load("v1").ranker.table
    assert int((table[1:] == 0).all(1).sum()) == 3
    with closing(Labels(settings, tmp_path)) as labels:
        assert 0 < labels.count() == labels.count(f"user_id = '{OTHER}'")


def test_a_project_of_the_first_release_keeps_its_bills(tmp_path, no_broker):
    settings = load_settings(copy_project("c12fbf5", tmp_path / "project"), no_broker)
    queries = ["FROM spend", "FROM performance", "SELECT * EXCLUDE (decision_id, user_id) FROM charges"]
    queries += ["SELECT ad_id, timestamp, clicked, converted, p_click, price_micros FROM impressions"]
    before = [rows(settings, f"{query} ORDER BY ALL") for query in queries]
    users = [each for (each,) in rows(settings, "SELECT DISTINCT user_id FROM events WHERE user_id NOTNULL")]
    assert traces(settings, users[0])
    assert forget(settings, users).problems == []
    assert [rows(settings, f"{query} ORDER BY ALL") for query in queries] == before
    assert rows(settings, "SELECT count(*) FROM events WHERE user_id NOT LIKE 'erased-%'") == [(0,)]
    assert (
        len(list(read_snapshots(Storage(settings)))) == 1 and audit(Archive(Storage(settings))).problems == []
    )
    assert not traces(settings, users[0])


def test_a_damaged_file_is_named_and_the_others_are_erased(settings, tmp_path):
    storage = Storage(settings)
    path = Archive(storage).files("events")[0].path
    shutil.rmtree(tmp_path / "data/snapshots/base")
    storage.write(path, storage.read(path)[:-9])
    storage.write("snapshots/recent/000000000000001-00000000.npz", VICTIM.encode())
    receipt = forget(settings, [VICTIM])
    assert len(receipt.problems) == 1 and path in receipt.problems[0]
    assert receipt.rewritten == {"events": 2, "snapshots": 2} and next(receipt.lines()).startswith("Partly")


@pytest.mark.parametrize("user_ids", [[], [""], ["x" * 513], ["\udcff"], VICTIM])
def test_bad_ids_erase_nobody(settings, user_ids):
    with pytest.raises(UsageError):
        forget(settings, user_ids)
    assert ErasureList(Storage(settings)).read() is None


def test_the_command_reads_a_file_as_it_is_saved_and_prints_no_id(settings, tmp_path, no_broker, monkeypatch):
    monkeypatch.setenv("ADLOOM_KAFKA_BROKERS", no_broker["kafka.brokers"])
    monkeypatch.setenv("ADLOOM_KAFKA_CONNECT_TIMEOUT", "100ms")
    file = tmp_path / "ids.txt"

    def run(*arguments):
        return CliRunner().invoke(app, ["-C", str(tmp_path), "forget", *arguments])

    file.write_text(f"{VICTIM},2026-01-01\n")
    assert "CSV" in str(run("--file", str(file)).exception) and isinstance(run().exception, UsageError)
    file.write_bytes(f"{VICTIM} \r\n\r\nzoë\r\n".encode("utf-16"))
    printed = run("--file", str(file), "third").output
    assert printed.startswith("Erased 3 users") and "events: 3" in printed and "could not be asked" in printed
    receipt = json.loads(run("zoë", "--json").output)
    assert receipt["already_erased"] == 1 and VICTIM not in printed and traces(settings, VICTIM) == set()
