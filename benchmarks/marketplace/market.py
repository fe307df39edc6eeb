"""A marketplace in simulated time: the product's own intake steps, folds and pipeline, with no broker."""

import tomllib
from importlib.resources import files
from typing import Any

import pyarrow as pa

from adloom.offline.simulator import Simulator
from adloom.operators.intake import join_ads
from adloom.operators.state import State
from adloom.schemas.settings import Settings
from adloom.schemas.tables import conform, event_schema
from adloom.streams.playback.replay_setup import replay_state

START = 1_772_409_600_000  # a Monday's midnight in UTC
IMPRESSIONS = 60_000  # of the history that the models are trained on

Event = tuple[str, str, int]  # a type, a decision id and a time


def as_init_writes(settings: Settings, explores: bool) -> Settings:
    """With the auction, and perhaps the exploration, of a new project."""
    written = tomllib.loads((files("adloom.cli") / "template" / "adloom.toml").read_text())
    names = ["auction", "exploration"] if explores else ["auction"]
    return settings.model_copy(
        update={name: getattr(settings, name).model_copy(update=written[name]) for name in names}
    )


def opening_state(settings: Settings, sim: Simulator) -> State:
    """Its features have the history. Its ledger has not, so pacing starts with no idea of the traffic."""
    state, _ = replay_state(settings, None, None)
    for events in sim.history(IMPRESSIONS):
        state.features.fold(events)
    return state


def fold(state: State, events: list[Event]) -> None:
    types, ids, times = zip(*events, strict=True)
    columns = {"type": types, "decision_id": ids, "event_id": ids}
    columns |= dict.fromkeys(("timestamp", "received_at", "logged_at"), times)
    verified = state.signer.verify(conform(pa.table(columns), event_schema(state.settings.attributes)))
    state.fold_events(join_ads(verified, state.catalog, 0))


def with_columns(table: pa.Table, **columns: Any) -> pa.Table:
    for name, values in columns.items():
        at = table.schema.get_field_index(name)
        table = table.set_column(at, table.field(at), pa.array(values, table.field(at).type))
    return table


def number(name: Any) -> int:
    return int(name.rpartition("-")[2])
