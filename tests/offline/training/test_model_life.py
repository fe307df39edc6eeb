"""Train, evaluate, release and roll back, on simulated history."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from typer.testing import CliRunner

from adloom.cli.main import app
from adloom.cli.train import _print
from adloom.models.training import fitting
from adloom.models.training.fitting import Curve
from adloom.offline.features.lifecycle import release_features
from adloom.offline.importing import import_files
from adloom.offline.simulator import Simulator, make_project, messages
from adloom.offline.training import evaluate, follow, release_model, rollback_model, train
from adloom.offline.training.labels import Labels, Split
from adloom.offline.training.release import as_by_chance, release_with_features
from adloom.operators.answers import Stamp
from adloom.operators.pipeline import answer
from adloom.operators.state import State
from adloom.operators.tasks import run_now
from adloom.operators.variants import pinned_graphs
from adloom.schemas.errors import AdloomError
from adloom.schemas.requests import check_request
from adloom.schemas.settings import load_settings
from adloom.schemas.settings.training import TrainingSettings
from adloom.schemas.times import format_time
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore, load_model
from adloom.storage.releases import Releases
from adloom.streams.local.processes import free_port
from tests.models.asking import query

SIM = Simulator(users=150, ads=400)
IMPRESSIONS = 16_000
SMALL = """
[training.retriever]
dim = 16
epochs = 8
negatives = 64
batch_size = 128
learning_rate = 0.01

[training.ranker]
dim = 8
layers = 1
tokens = 4
hidden = 32
epochs = 2
batch_size = 256
learning_rate = 0.01
"""
EXAMPLE_RANKER = Path(__file__).parents[3] / "examples/own_ranker/my_ranker.py"
BRIEF = {"training.retriever.epochs": 1, "training.ranker.epochs": 1}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    make_project(root, SIM, IMPRESSIONS)
    with (root / "adloom.toml").open("a") as file:
        file.write(SMALL)
    return root, train(load_settings(root))


@pytest.fixture
def report(original):
    return original[1]


@pytest.fixture
def root(original, tmp_path, monkeypatch):
    """A project with model v1 trained and nothing released. Further runs may be brief."""
    monkeypatch.setattr(fitting, "MIN_STEPS", 1)
    return shutil.copytree(original[0], tmp_path / "project")


def live(settings):
    storage = Storage(settings)
    return load_model(storage, Releases(storage).latest("model"))


def invoke(root, *arguments):
    return CliRunner().invoke(app, ["-C", str(root), *arguments], catch_exceptions=False)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def project_of(events, root):
    """The same project on other events."""
    shutil.rmtree(root / "data")
    (root / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in messages(events)))
    settings = load_settings(root)
    for kind in ("ads", "events"):
        import_files(settings, kind, [root / f"{kind}.jsonl"])
    return settings


def of_type(events, *types):
    return events.filter(pa.compute.field("type").isin(types))


def test_both_models_beat_their_rivals(report):
    assert report.ranking.auc > report.baseline.ranking.auc + 0.02
    assert report.ranking.normalized_entropy < min(report.baseline.ranking.normalized_entropy, 1)
    assert report.ranking.calibration == pytest.approx(1, abs=0.2)
    assert report.retrieval.recall["50"] > report.popularity.retrieval.recall["50"]
    assert sum(report.gate_shares.values()) == pytest.approx(1)
    assert report.new_ads.ranking.rows > 0


def test_unseen_ads_are_placed_by_their_attributes(root):
    model = ModelStore(Storage(load_settings(root))).load("v1")
    unseen = SIM.ads(400, 1400)
    vectors, biases = model.embed_ads(unseen)
    clicks = of_type(SIM.events(IMPRESSIONS), "click").to_pylist()[::-1]
    chosen, random = [], []
    for user in range(30):
        own = [click for click in clicks if click["user_id"] == f"user-{user}"][:20]
        recent = {"feature__recent_clicks": "ad_id", "feature__recent_categories": "ad__category"}
        request = pa.table({name: [[click[column] for click in own]] for name, column in recent.items()})
        weights, offsets = query(model, request)
        logits, gates = np.split(vectors @ weights.T + offsets, 2, axis=1)
        scores = (np.exp(gates) * logits).sum(1) / np.exp(gates).sum(1) + biases
        truth = SIM.click_probability(np.full(1000, user), np.arange(400, 1400), SIM.end)
        chosen.append(truth[np.argsort(-scores)[:50]].mean())
        random.append(truth.mean())
    assert np.mean(chosen) > 1.5 * np.mean(random)


def test_an_ads_bias_starts_from_its_clicks(root):
    model = ModelStore(Storage(load_settings(root))).load("v1")
    clicks = of_type(SIM.events(IMPRESSIONS), "click")["ad_id"].value_counts()
    ids = [*clicks.field("values").to_pylist(), "unseen"]
    *seen, unseen = model.encoder.popularity[model.encoder.encode(pa.table({"ad_id": ids}), "ad").ids[:, 0]]
    assert np.corrcoef(seen, np.log1p(clicks.field("counts")))[0, 1] > 0.8
    assert unseen == 0


def test_the_stored_model_evaluates_as_it_did_when_trained(root, report):
    assert evaluate(load_settings(root)) == report


def test_a_release_needs_its_features_and_is_then_a_no_op(root):
    settings = load_settings(root)
    with pytest.raises(AdloomError, match=r"not released.*ad_ctr_7d.*adloom features release"):
        release_model(settings)
    assert live(settings).version == "baseline"
    release_features(settings)
    assert release_model(settings).number == release_model(settings, "v1").number == 1
    assert live(settings).version == "v1"


def test_a_worse_model_is_refused_unless_forced_and_rollback_walks_back(root):
    settings = load_settings(root)
    release_model(settings, force=True)
    train(load_settings(root, BRIEF | {"training.ranker.learning_rate": 1e-9}))
    with pytest.raises(AdloomError, match=r"v2 is worse than the live model v1.*normalized entropy"):
        release_model(settings)
    release_model(settings, force=True)
    assert [rollback_model(settings).body["version"] for _ in range(2)] == ["v1", "baseline"]
    with pytest.raises(AdloomError, match="nothing to roll back"):
        rollback_model(settings)


def test_the_baseline_passes_the_checks_as_any_version_does(root):
    assert release_model(load_settings(root), "baseline").body == {"version": "baseline"}


def test_a_model_with_no_signal_is_refused_unless_forced(root):
    shown = of_type(SIM.events(2000), "impression")
    clicks = shown.take(np.random.default_rng(0).choice(len(shown), 80, replace=False))
    for name, values in {
        "type": pa.repeat("click", 80),
        "event_id": pa.array([f"click-{n}" for n in range(80)]),
        "timestamp": pa.compute.add(clicks["timestamp"], 1),
    }.items():
        clicks = clicks.set_column(clicks.schema.get_field_index(name), clicks.field(name), values)
    settings = project_of(pa.concat_tables([shown, clicks]), root)
    with pytest.raises(AdloomError, match=r"no better than chance.*AUC"):
        invoke(root, "train", "--release")
    assert live(settings).version == "baseline"
    assert release_model(settings, force=True).body["version"] == "v1"


def test_a_retriever_alone_must_beat_chance_too(report):
    def figure(**recall):
        retrieval = msgspec.structs.replace(report.retrieval, clicks=100, ads=100, recall=recall)
        return as_by_chance(msgspec.structs.replace(report, ranking=None, retrieval=retrieval))

    assert "recall@10 0.1500" in figure(**{"10": 0.15, "50": 0.55})
    assert figure(**{"10": 0.17, "50": 0.55}) is None


def test_conversions_get_a_figure_or_the_reason(root, report):
    assert (report.conversion.auc is not None, report.conversion_note) == (True, None)
    with (root / "adloom.toml").open("a") as file:
        file.write('[training]\nconversion_window = "30d"\n')
    assert "no test click is as old as training.conversion_window (30d)" in invoke(root, "evaluate").stdout


@pytest.mark.parametrize("name", ["weights.safetensors", "model.json"])
def test_a_damaged_file_is_found_by_its_checksum(root, name):
    settings = load_settings(root)
    release_model(settings, force=True)
    path = root / "data" / "models" / "v1" / name
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    for attempt in (lambda: live(settings), lambda: release_model(settings, force=True)):
        with pytest.raises(AdloomError, match=f"{name} in data_dir is damaged"):
            attempt()


def test_a_damaged_model_neither_hides_the_others_nor_traps_a_rollback(root):
    settings = load_settings(root)
    shutil.copytree(root / "data/models/v1", root / "data/models/v2")
    for version in ("v2", "v1"):
        release_model(settings, version, force=True)
    (root / "data/models/v2/model.json").write_text("{")
    listed = json.loads(invoke(root, "models", "list", "--json").stdout)
    assert ([model["version"] for model in listed["models"]], [*listed["unreadable"]]) == (["v1"], ["v2"])
    with pytest.raises(AdloomError, match="models release VERSION --force"):
        rollback_model(settings)
    assert release_model(settings, "baseline", force=True).body == {"version": "baseline"}


def test_a_model_whose_attribute_changed_type_is_warned_of_and_refused(root, caplog):
    release_features(load_settings(root))
    edit(root / "adloom.toml", 'device = "string"', 'device = "string[]"')
    with pytest.raises(AdloomError, match=r"context\.device as string, and it is now string\[\]"):
        release_model(load_settings(root))
    evaluate(load_settings(root))
    assert "context.device as string" in caplog.text


def test_a_refused_model_releases_no_features(root):
    settings = load_settings(root)
    release_model(settings, force=True)
    train(load_settings(root, BRIEF | {"training.ranker.learning_rate": 1e-9}))
    with pytest.raises(AdloomError, match="v2 is worse"):
        release_with_features(settings, "v2")
    edit(root / "features.py", '"1h"', '"2h"')
    with pytest.raises(AdloomError, match="edited after model v2"):
        release_with_features(settings, "v2", force=True)
    assert not Releases(Storage(settings)).features()


def test_train_and_release_stops_at_a_broken_feature_before_it_trains(root):
    edit(root / "features.py", "def last_category():", "def last_category(:")
    with pytest.raises(AdloomError, match="every feature to compile"):
        invoke(root, "train", "--release")
    assert ModelStore(Storage(load_settings(root))).versions() == ["v1"]


def test_a_newer_format_and_an_unknown_version_are_refused(root):
    card = root / "data" / "models" / "v1" / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"format": 3}))
    with pytest.raises(AdloomError, match="upgrade adloom"):
        evaluate(load_settings(root))
    with pytest.raises(AdloomError, match="adloom models list"):
        evaluate(load_settings(root), "../v1")


def test_an_interrupted_run_resumes_to_the_same_model(root, report):
    settings, steps = load_settings(root, {"training.checkpoint_every": "0s"}), []

    def interrupt(step, total, description):
        if description.startswith("Training the ranker") and step == 60:
            raise KeyboardInterrupt

    with pytest.raises(AdloomError, match="without --resume"):
        train(settings, resume=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "MIN_STEPS", 100)
        with pytest.raises(KeyboardInterrupt):
            train(settings, progress=interrupt)
        resumed = train(settings, resume=True, progress=lambda *step: steps.append(step))
    assert next(step for step, _, description in steps if description.startswith("Training")) == 45
    assert msgspec.structs.replace(resumed, version="v1") == report
    assert not Storage(settings).list("checkpoints")


def test_a_warm_start_learns_only_newer_rows(root, report):
    with pytest.raises(AdloomError, match=r"training\.ranker\.hidden = 32"):
        train(load_settings(root, {"training.ranker.hidden": 64}), warm_start=True)
    with pytest.raises(AdloomError, match="new to the warm start"):
        train(load_settings(root), warm_start=True)
    more = BRIEF | {"training.validation_share": 0.05}
    warm = train(load_settings(root, more), warm_start=True)
    assert warm.ranking.auc > report.ranking.auc - 0.02
    edit(root / "features.py", '"1h"', '"30d"')
    with pytest.raises(AdloomError, match="'user_clicks_1h' has changed"):
        train(load_settings(root, more), warm_start=True)


def test_a_ranker_that_is_trained_alone_can_be_pruned(root, report):
    pruned = train(load_settings(root, {"training.ranker.prune": 0.5}), only="ranker")
    assert pruned.unpruned != pruned.ranking
    assert min(pruned.unpruned.auc, pruned.ranking.auc) > report.ranking.auc - 0.01


def test_a_run_that_prunes_reports_the_dense_model_too(root, report, monkeypatch):
    monkeypatch.setattr(fitting, "MIN_STEPS", 100)
    pruned = train(load_settings(root, {"training.ranker.prune": 0.5, "training.retriever.epochs": 1}))
    assert pruned.unpruned == report.ranking != pruned.ranking
    assert pruned.ranking.auc > report.ranking.auc - 0.01
    assert ModelStore(Storage(load_settings(root))).load("v2").ranker.heads.linears[0].out_features == 16
    with pytest.raises(AdloomError, match=r"prune = 0\.5, and pruned units do not grow back"):
        train(load_settings(root), warm_start=True)


def test_replay_names_every_attribute_that_the_model_can_no_longer_read(root, caplog):
    edit(root / "adloom.toml", 'country = "string"\ndevice = "string"', 'device = "int"')
    (root / "one.jsonl").write_text('{"topic": "requests", "value": {"user_id": "u"}}\n')
    assert invoke(root, "replay", str(root / "one.jsonl"), "--model", "v1").exit_code == 0
    assert "context.country as string, and it is now not declared; with" in caplog.text
    assert "context.device as string, and it is now int" in caplog.text


def test_clicks_alone_train_the_retriever(root):
    trained = train(project_of(of_type(SIM.events(IMPRESSIONS), "click"), root))
    assert trained.ranking is None
    assert trained.retrieval.recall["50"] > 2 * 50 / 400


def test_too_little_data_and_no_clicks_get_clear_messages(root):
    with pytest.raises(AdloomError, match=r"too little data.*need 20"):
        train(project_of(SIM.events(60), root))
    with pytest.raises(AdloomError, match=r"no clicks.*click_window"):
        train(project_of(of_type(SIM.events(2000), "impression"), root))


def test_the_commands(root):
    def run(*arguments):
        outcome = invoke(root, *arguments)
        assert outcome.exit_code == 0
        return json.loads(outcome.stdout) if "--json" in arguments else outcome.stdout

    trained = run("train", "--release", "--seed", "1", "--json")
    assert {"auc", "normalized_entropy", "calibration"} <= trained["ranking"].keys()
    assert (trained["version"], trained["released"], trained["retrieval"]["ads"] > 0) == ("v2", True, True)
    assert [model["live"] for model in run("models", "list", "--json")["models"]] == [False, True]
    assert "popularity" in run("evaluate", "v1")
    assert run("models", "release", "v1", "--force", "--json") == {"version": "v1", "release": 2}
    assert "v2 is live" in run("models", "rollback")
    assert "v2 is live" in run("models", "list")


def test_the_printed_report_reads_well_with_one_row_and_past_the_limit_of_epochs(report, capsys):
    curves = {"ranker": Curve([1, 100], [0.1, 0.2], cut_short=False)}
    _print(msgspec.structs.replace(report, left_out={"impressions": 1}, curves=curves), TrainingSettings())
    said = capsys.readouterr().out
    assert "Left out, impressions: 1\n" in said and "At epoch 100 (past 50, " in said


def test_training_says_when_a_limit_stopped_it_and_the_report_draws_the_curves(root, report):
    assert (
        report.curves["ranker"].cut_short and "training.ranker.epochs (2) stopped it" in report.warnings[-1]
    )
    edit(root / "adloom.toml", "epochs = 2\n", "")
    outcome = invoke(root, "train", "--only", "ranker", "--json")
    curve, warnings = (trained := json.loads(outcome.stdout))["curves"]["ranker"], trained["warnings"]
    assert not curve["cut_short"] and not warnings and min(curve["losses"]) < curve["losses"][-1]
    assert "Training the ranker, validation loss" in outcome.stderr
    invoke(root, "report", "--output", str(root / "report.html"))
    assert "Training the ranker of v2" in (root / "report.html").read_text()


@pytest.mark.parametrize("given", [["test_from"], ["validation_from"], ["validation_from", "test_from"]])
def test_a_split_at_a_date(root, given):
    days = {"validation_from": "2025-12-30", "test_from": "2025-12-31"}
    settings = load_settings(root, {f"training.{name}": days[name] for name in given})
    with closing(Labels(settings, root)) as labels:
        assert [format_time(getattr(labels, name))[:13] for name in given] == [f"{days[n]}T00" for n in given]
        train_rows, validation, test = (labels.count(part=part) for part in Split)
    if given == ["test_from"]:
        assert validation / train_rows == pytest.approx(1 / 7, rel=0.01)
    elif given == ["validation_from"]:
        assert test / validation == pytest.approx(2, rel=0.01)


def test_an_input_that_gives_the_label_away_is_named(root):
    edit(root / "adloom.toml", 'device = "string"', 'device = "string"\ndwell = "float"\nmood = "string"')
    rows, random = [], np.random.default_rng(0)
    for number, clicked in enumerate((random.random(3000) < 0.05).tolist()):
        mood = "glad" if clicked and number % 5 else "calm"
        attributes = {"dwell": random.random() + clicked, "mood": mood, "age": int(random.integers(80))}
        ids = {
            "user_id": f"u{number}",
            "ad_id": f"ad-{number % 50}",
            "timestamp": SIM.start + 60_000 * number,
        }
        rows += [
            {"type": type_, "attributes": attributes, **ids}
            for type_ in ["impression", "click"][: 1 + clicked]
        ]
    shutil.rmtree(root / "data")
    (root / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    import_files(settings := load_settings(root, BRIEF), "events", [root / "rows.jsonl"])
    leaks = [each.split()[0] for each in train(settings, only="ranker").warnings if "label away" in each]
    assert sorted(leaks) == ["context.dwell", "context.mood"]


def test_one_model_is_trained_alone_and_a_new_ranker_embeds_no_ad(root, report):
    settings = load_settings(root, BRIEF)
    with (root / "features.py").open("a") as file:
        file.write('feature(clicks.by(user.id).count(), name="user_clicks")\n')
    ranked = train(settings, only="ranker")
    assert ranked.retrieval == report.retrieval and ranked.ranking != report.ranking
    retrieved = train(settings, only="retriever")
    assert retrieved.ranking == ranked.ranking and retrieved.retrieval != report.retrieval
    assert evaluate(settings) == retrieved

    old, new = map(ModelStore(Storage(settings)).load, ["v1", "v2"])
    states = State(settings, model=old, warm=pinned_graphs(new)), State(settings, model=new)
    for state in states:
        state.fold_ads(SIM.ads())
        state.fold_events(SIM.events(2000))
    new.embed_ads = None
    states[0].use_model(new, run_now(states[0].index.prepare(new)))
    requests = [check_request(each, "", settings.attributes, 200) for each in SIM.requests(5)]
    switched, fresh = ([each.result for each in answer(state, requests, Stamp(SIM.end))] for state in states)
    assert switched == fresh and fresh[0].model_version == "v2" and fresh[0].ads

    edit(root / "features.py", '"1h"', '"2h"')
    with pytest.raises(AdloomError, match="'user_clicks_1h' has changed since the retriever of v3"):
        train(settings, only="ranker")


def with_module(root, text=None):
    (root / "my_ranker.py").write_text(text or EXAMPLE_RANKER.read_text())
    return load_settings(root, {"training.ranker.module": "my_ranker.py:Ranker"})


def test_ones_own_ranker_trains_goes_on_learning_and_serves_without_its_file(root, report):
    settings = with_module(root)
    trained = train(settings, only="ranker")
    assert trained.ranking.auc > report.baseline.ranking.auc + 0.02
    release_features(settings)
    release_model(settings, force=True)
    assert list(follow(settings, once=True))
    (root / "my_ranker.py").unlink()
    assert evaluate(load_settings(root), "v2").ranking == trained.ranking
    state = State(settings, model=live(settings))
    state.fold_ads(SIM.ads())
    requests = [check_request(each, "", settings.attributes, 200) for each in SIM.requests(4)]
    together = [each.result for each in answer(state, requests, Stamp(SIM.end))]
    assert together == [answer(state, [request], Stamp(SIM.end))[0].result for request in requests]
    assert all(0 < ad.p_click < 1 for result in together for ad in result.ads)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("class Ranker", "class Other", "has no torch.nn.Module called Ranker"),
        ("import torch\n", "import nothing_at_all\n", "at line 3: ModuleNotFoundError"),
        ("width + 64, 2)", "width + 64, 1)", r"logits \[n, 2\]"),
        (
            "        for cross in",
            "        first = first - first.mean(0) * 9\n        for cross in",
            "that row alone",
        ),
        (
            "        for cross in",
            "        first = first + torch.rand(1)\n        for cross in",
            "random numbers",
        ),
    ],
)
def test_a_module_that_cannot_serve_is_refused_before_any_training(root, old, new, why):
    def progress(completed, total, description):
        assert not description.startswith("Training")

    with pytest.raises(AdloomError, match=f"training.ranker.module.*{why}"):
        train(with_module(root, EXAMPLE_RANKER.read_text().replace(old, new)), progress=progress)


def test_torchrun_trains_one_model_on_two_processes(root, report):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launch, f"--master-port={free_port()}", "-m", "adloom.cli", "-C", root, "train", "--json"]
    text = (root / "adloom.toml").read_text()
    (root / "adloom.toml").write_text(text + "\n[training]\nshard_above = 2000\n")
    trained = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=600).stdout)
    assert trained["ranking"]["auc"] == pytest.approx(report.ranking.auc, abs=0.03)
    assert ModelStore(Storage(load_settings(root))).versions() == ["v1", "v2"]
