"""Experiments and shadows, as releases. Each release holds all that is in force after it."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from adloom.models.interface import Model
from adloom.operators.variants import Arms, Treatment
from adloom.schemas.errors import AdloomError, UsageError, quoted, suggestion
from adloom.storage.data_dir import Storage
from adloom.storage.models import load_model
from adloom.storage.releases import Release, Releases

# Shadows are numbered apart, since they affect no result.
TrialKind = Literal["experiments", "shadows"]
TrialAction = Literal["start", "share", "stop", "promote"]


class Trial(Struct, frozen=True, omit_defaults=True):
    """One experiment or shadow. `model` is the body of a model's release, and a shadow has no `share`."""

    name: str
    share: float | None = None
    model: dict[str, Any] | None = None
    auction: dict[str, Any] = {}

    @property
    def version(self) -> str | None:
        return self.model["version"] if self.model else None

    @property
    def kind(self) -> TrialKind:
        return "shadows" if self.share is None else "experiments"


class Trials(Struct, frozen=True):
    """A release's body: the name that it is about, what runs, and the settings promoted, oldest first."""

    name: str = ""
    running: list[Trial] = []
    promoted: list[Trial] = []

    def promoted_settings(self) -> dict[str, tuple[Any, str]]:
        """Each auction setting that holds over adloom.toml's, with the experiment that it came from."""
        return {key: (value, each.name) for each in self.promoted for key, value in each.auction.items()}


class Phase(Struct):
    """A time with one share. Its results have a `releases.experiments` of `first` or more, below `end`."""

    share: float | None
    since: int
    first: int
    end: int | None = None


class Experiment(Struct):
    """An experiment or a shadow, from its start on. `share` is its latest."""

    name: str
    kind: Literal["model", "auction", "shadow"]
    state: Literal["running", "stopped", "promoted"]
    share: float | None
    model: str | None
    settings: dict[str, Any]
    started_at: int
    ended_at: int | None
    phases: list[Phase]

    @property
    def treatment(self) -> str:
        changes = (f"{name}={'none' if value is None else value}" for name, value in self.settings.items())
        return f"model {self.model}" if self.model else ", ".join(changes)

    @property
    def audience(self) -> str:
        return "shadow" if self.share is None else f"{100 * self.share:g}% of the users"

    @property
    def summary(self) -> str:
        if self.share is None:
            return f"Model {self.model} is in shadow."
        return f"Experiment {self.name} gives {self.audience} {self.treatment}."


def trials_at(releases: Releases, kind: TrialKind, number: int | None = None) -> Trials:
    """What is in force after a release: by default the latest, and with 0 none."""
    number = releases.count(kind) if number is None else number
    return _body(releases.get(kind, number)) if number else Trials()


def running_trials(releases: Releases) -> list[Trial]:
    return [trial for kind in get_args(TrialKind) for trial in trials_at(releases, kind).running]


def publish_trial(
    releases: Releases, action: TrialAction, trial: Trial, check: Callable[[Trials], None] | None = None
) -> Release:
    """Publish one change. `check` may refuse it, given what is in force."""
    number = releases.count(trial.kind)
    before = trials_at(releases, trial.kind, number)
    if check:
        check(before)
    running = [each for each in before.running if each.name != trial.name]
    promoted = [each for each in before.promoted if each.name != trial.name]
    running += [trial] if action in ("start", "share") else []
    promoted += [trial] if action == "promote" and trial.auction else []

    def unchanged() -> None:
        if releases.count(trial.kind) != number:
            raise AdloomError(
                "the experiments changed meanwhile; see `adloom experiments list` and try again."
            )

    after = Trials(trial.name, sorted(running, key=lambda each: each.name), promoted)
    return releases.publish(trial.kind, msgspec.to_builtins(after), action, unchanged)


def promote_trials_of(releases: Releases, version: str) -> None:
    """End the experiment and the shadow of a model that now serves everybody."""
    for trial in running_trials(releases):
        if trial.version == version:
            publish_trial(releases, "promote", trial)


def experiment_history(releases: Releases) -> list[Experiment]:
    """Every experiment and shadow, in the order of their starts. A name may have been used more than once."""
    found = [each for kind in get_args(TrialKind) for each in _experiments(releases.history(kind))]
    return sorted(found, key=lambda each: each.started_at)


def running_experiments(releases: Releases) -> list[Experiment]:
    return [each for each in experiment_history(releases) if each.state == "running"]


def find_experiment(releases: Releases, name: str | None) -> Experiment:
    """The latest of that name, or else of that model. With no name: the one that runs, or the latest."""
    history = experiment_history(releases)
    if not history:
        raise AdloomError("no experiment has been started; see `adloom experiments start --help`.")
    if name is None:
        running = [each for each in history if each.state == "running"]
        require_one([each.name for each in running])
        return (running or history)[-1]
    found = [each for each in history if each.name == name] or [e for e in history if e.model == name]
    if not found:
        hint = suggestion(name, [each.name for each in history]) or "; see `adloom experiments list`."
        raise AdloomError(f"there is no experiment {quoted(name)}{hint}")
    return found[-1]


def require_one(names: list[str]) -> None:
    if len(names) > 1:
        raise UsageError(f"several experiments are running; name one of {', '.join(names)}.")


def versions_tried(releases: Releases) -> set[str]:
    """The models that any experiment or shadow names, running or past."""
    return {each.model for each in experiment_history(releases) if each.model}


def load_arms(
    storage: Storage, releases: Releases, number: int, device: str, held: Model | None = None
) -> Arms:
    """A release of experiments, ready to serve. A model that is `held` is not loaded again."""
    trials, treatments = trials_at(releases, "experiments", number), []
    for trial in trials.running:
        model = held if held and held.version == trial.version else None
        if trial.model and model is None:
            model = load_model(
                storage, replace(releases.get("experiments", number), body=trial.model), device
            )
        treatments.append(Treatment(trial.name, trial.share or 0, model, trial.auction))
    return Arms(tuple(treatments), {key: value for key, (value, _) in trials.promoted_settings().items()})


def load_shadow(storage: Storage, releases: Releases, number: int, device: str) -> Model | None:
    for trial in trials_at(releases, "shadows", number).running:
        return load_model(storage, replace(releases.get("shadows", number), body=trial.model), device)
    return None


def _body(release: Release) -> Trials:
    try:
        return msgspec.convert(release.body, Trials)
    except msgspec.ValidationError as error:
        raise AdloomError(
            f"release {release.number} of {release.kind} is damaged ({error}); restore it from a backup."
        ) from None


def _experiments(history: list[Release]) -> Iterator[Experiment]:
    """Each is yielded at its start, and kept up to date by the releases that follow."""
    latest: dict[str, Experiment] = {}
    for release in history:
        body, at = _body(release), release.timestamp
        trial = next((each for each in body.running if each.name == body.name), None)
        if trial and release.action == "start":
            kind: Any = "shadow" if trial.share is None else "model" if trial.model else "auction"
            settings = {f"auction.{key}": value for key, value in trial.auction.items()}
            latest[body.name] = Experiment(
                body.name, kind, "running", None, trial.version, settings, at, None, []
            )
            yield latest[body.name]
        own = latest[body.name]
        if own.phases and own.phases[-1].end is None:
            own.phases[-1].end = release.number
        if trial:
            own.share = trial.share
            own.phases.append(Phase(trial.share, at, release.number))
        else:
            own.state, own.ended_at = (
                "promoted" if release.action == "promote" else "stopped",
                own.ended_at or at,
            )
