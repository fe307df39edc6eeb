"""`adloom train --follow`."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from adloom.cli.common import emit, progress
from adloom.schemas.errors import Terminated
from adloom.schemas.times import format_time

if TYPE_CHECKING:
    from adloom.offline.training.following.follower import ModelUpdate
    from adloom.schemas.settings import Settings


def keep_following(settings: "Settings", once: bool, serves_metrics: bool, as_json: bool) -> None:
    """A line for each model. With no model so far, it trains and releases one first."""
    from adloom.offline.training import follow
    from adloom.streams.http import serving_probes

    count = 0
    with ExitStack() as stack:
        if serves_metrics:
            stack.enter_context(serving_probes(settings.http))
        _have_a_model(settings)
        try:
            for update in follow(settings, once):
                count += 1
                emit(update) if as_json else print(_line(update))
                sys.stdout.flush()
        except (KeyboardInterrupt, Terminated):
            if once:
                raise
    if once and not count:
        every, clicks = settings.training.follow.every, settings.training.follow.min_clicks
        print(
            f"Nothing is new: an update needs {every} of rows with closed labels, and {clicks} clicks.",
            file=sys.stderr,
        )


def _have_a_model(settings: "Settings") -> None:
    from adloom.offline.training import train
    from adloom.offline.training.release import release_with_features, whole_features
    from adloom.storage.data_dir import Storage
    from adloom.storage.models import ModelStore

    if not ModelStore(Storage(settings)).versions():
        whole_features(settings)
        with progress("Training", also_piped=True) as update:
            release_with_features(settings, train(settings, progress=update).version, progress=update)


def _line(update: "ModelUpdate") -> str:
    before = update.before
    scored = f", on which its parent had log loss {before.log_loss:.4f}" if before and before.log_loss else ""
    fate = "It is live" if update.outcome == "released" else f"It is {update.outcome}: {update.reason}"
    rows = f"{update.rows:,} rows up to {format_time(update.learnt_until)}"
    return f"Model {update.version} learnt {rows}{scored}. {fate}."
