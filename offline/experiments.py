"""Starting, promoting and stopping experiments. Each is a release, which running workers take in."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace
from pydantic import ValidationError

from adloom.models.interface import BASELINE
from adloom.offline.analysis.experiment_report import report_experiment
from adloom.schemas.errors import AdloomError, UsageError, quoted, suggestion
from adloom.schemas.settings import Settings
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.settings.load import describe_error
from adloom.storage.data_dir import Storage
from adloom.storage.experiments import (
    Experiment,
    Trial,
    Trials,
    experiment_history,
    find_experiment,
    publish_trial,
    require_one,
    running_trials,
    trials_at,
)
from adloom.storage.models import ModelStore
from adloom.storage.releases import Releases

__all__ = [
    "list_experiments",
    "promote_experiment",
    "release_shadow",
    "release_share",
    "report_experiment",
    "start_experiment",
    "stop_experiment",
]

# Each acts within one request, or travels in its decision ids. The others govern what all users share.
_PER_ARM = [
    f"auction.{name}"
    for name in (
        "pricing",
        "floor_micros",
        "min_p_click",
        "min_cpc_micros",
        "slots_per_advertiser",
        "repeat_click_window",
    )
]
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_MODELS_NAME = re.compile(rf"(v[0-9]+|{BASELINE})(-shadow)?")

log = logging.getLogger(__name__)


def start_experiment(
    settings: Settings, name: str, share: float, changes: Mapping[str, Any] | None = None
) -> Experiment:
    """Give a share of the users other auction settings, such as `{"auction.floor_micros": 500_000}`.

    For an experiment that is running, this changes the share.
    """
    _check_share(share)
    releases, auction = Releases(Storage(settings)), _checked_changes(changes or {})
    running = next((each for each in trials_at(releases, "experiments").running if each.name == name), None)
    if running and auction in ({}, running.auction):
        return _start(settings, replace(running, share=share))
    if running:
        raise AdloomError(f"{name} is running with another treatment; stop it, or choose another name.")
    if not _NAME.fullmatch(name):
        raise UsageError(f"{quoted(name)} cannot be a name; use up to 64 letters, digits, '.', '_' and '-'.")
    if _MODELS_NAME.fullmatch(name):
        raise UsageError(f"{name} is a model's name; choose another, or use `adloom models release`.")
    if not auction:
        raise UsageError("say what the treatment changes, such as --set auction.floor_micros=500000.")
    return _start(settings, Trial(name, share, auction=auction))


def release_share(
    settings: Settings,
    version: str | None,
    share: float,
    force: bool = False,
    progress: Callable[..., None] = lambda *_, **__: None,
) -> Experiment:
    """Serve a share of the users from a model (None is the newest), or change its share.

    Unless forced, it must pass the checks of `release_model`. This ends its shadow.
    """
    from adloom.offline.training.release import check_release

    _check_share(share)
    releases, trial = Releases(Storage(settings)), _model_trial(settings, version, share)
    trials = trials_at(releases, "experiments")
    _refuse_clash(trial, trials)  # before the slow checks too
    if not force and all(each.name != trial.name for each in trials.running):
        check_release(settings, trial.name, progress)
    started = _start(settings, trial)
    for shadow in trials_at(releases, "shadows").running:
        if shadow.version == trial.version:
            publish_trial(releases, "stop", shadow)
    return started


def release_shadow(settings: Settings, version: str | None = None, force: bool = False) -> Experiment:
    """Score live requests with a model (by default the newest), and log that.

    No user sees it, so it only has to be able to read today's features and attributes.
    """
    from adloom.offline.training.release import check_inputs

    trial = _model_trial(settings, version, None)
    if not force:
        check_inputs(settings, trial.version or BASELINE)
    return _start(settings, trial)


def list_experiments(settings: Settings) -> list[Experiment]:
    """Every experiment and shadow, running or past, in the order of their starts."""
    return experiment_history(Releases(Storage(settings)))


def promote_experiment(settings: Settings, name: str | None = None) -> Experiment:
    """Give everybody the treatment. `name` may be left out where only one experiment runs."""
    releases = Releases(Storage(settings))
    trial = _choose(releases, name, running_trials(releases))
    if trial.model:
        from adloom.offline.training.release import release_model

        release_model(settings, trial.version, force=True)  # which ends its experiment and its shadow
    else:
        _end(releases, trial, promote=True)
    return find_experiment(releases, trial.name)


def stop_experiment(settings: Settings, name: str | None = None) -> Experiment:
    """Give everybody the control. Settings that were promoted under the name stop holding."""
    releases = Releases(Storage(settings))
    promoted = trials_at(releases, "experiments").promoted if name else []
    trial = _choose(releases, name, running_trials(releases) + promoted)
    _end(releases, trial, promote=False)
    return find_experiment(releases, trial.name)


def _choose(releases: Releases, name: str | None, trials: Sequence[Trial]) -> Trial:
    if name is None:
        require_one([each.name for each in trials])
    found = [each for each in trials if name in (None, each.name)] or [e for e in trials if e.version == name]
    if found:
        return found[0]
    if name is None:
        raise AdloomError("no experiment is running; see `adloom experiments list`.")
    past = find_experiment(releases, name)
    undo = " `adloom models rollback` takes a model back." if past.state == "promoted" and past.model else ""
    raise AdloomError(f"{past.name} is not running: it was {past.state}.{undo}")


def _model_trial(settings: Settings, version: str | None, share: float | None) -> Trial:
    storage = Storage(settings)
    store = ModelStore(storage)
    version, live = version or store.newest(), Releases(storage).latest("model")
    if version == (live.body["version"] if live else BASELINE):
        log.warning("Model %s is the live one, so it is compared with itself.", version)
    name = f"{version}-shadow" if share is None else version
    return Trial(name, share, store.release_body(version))


def _start(settings: Settings, trial: Trial) -> Experiment:
    releases = Releases(storage := Storage(settings))
    if trial.version:
        ModelStore(storage).keep(trial.version)
    running = trials_at(releases, trial.kind).running
    if trial not in running:
        is_running = any(each.name == trial.name for each in running)
        publish_trial(
            releases, "share" if is_running else "start", trial, lambda now: _refuse_clash(trial, now)
        )
    return find_experiment(releases, trial.name)


def _end(releases: Releases, trial: Trial, promote: bool) -> None:
    def still_in_force(now: Trials) -> None:
        if trial not in now.running + now.promoted:
            raise AdloomError(f"{trial.name} was changed meanwhile; see `adloom experiments list`.")

    publish_trial(releases, "promote" if promote else "stop", trial, still_in_force)


def _refuse_clash(trial: Trial, now: Trials) -> None:
    if any(each.name == trial.name for each in now.promoted):
        raise AdloomError(f"the settings of {trial.name} were promoted and still hold; choose another name.")
    for other in now.running:
        shared = [f"auction.{key}" for key in trial.auction if key in other.auction]
        shared += ["a model"] if trial.model and other.model else []
        if shared and other.name != trial.name:
            raise AdloomError(
                f"{other.name} is trying {shared[0]} already; promote it, "
                f"or run `adloom experiments stop {other.name}`."
            )


def _check_share(share: float) -> None:
    if not 0 < share <= 1:
        hint = "`adloom experiments stop` ends one" if share == 0 else "0.1 is a tenth of the users"
        raise UsageError(f"a share must be above 0 and at most 1, not {share:g}; {hint}.")


def _checked_changes(changes: Mapping[str, Any]) -> dict[str, Any]:
    """The auction's own names, with values of their types."""
    for name in changes:
        if name not in _PER_ARM:
            allowed = f"an experiment can set only {', '.join(_PER_ARM)}."
            section, _, key = name.partition(".")
            if section in Settings.model_fields and (
                section != "auction" or key in AuctionSettings.model_fields
            ):
                raise UsageError(f"{quoted(name)} cannot differ between users; {allowed}")
            raise UsageError(f"unknown setting {quoted(name)}{suggestion(name, _PER_ARM) or f'; {allowed}'}")
    given = {name.removeprefix("auction."): value for name, value in changes.items()}
    try:
        return AuctionSettings.model_validate(given).model_dump(mode="json", include=set(given))
    except ValidationError as error:
        raise UsageError(f"auction.{describe_error(error, AuctionSettings)[1]}") from None
