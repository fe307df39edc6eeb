"""The whole pipeline in one process, with no broker and no clock but the messages' own."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from numpy.typing import NDArray

from adloom.operators.answers import Stamp
from adloom.operators.cutover import Cutover
from adloom.operators.early_stamps import EarlyStamps
from adloom.operators.intake import admit, rank_requests
from adloom.operators.pipeline import answer
from adloom.operators.tables.deduplicator import Deduplicator
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.messages import DeadLetter, InputKind, Positions, Result
from adloom.schemas.requests import parse_request
from adloom.schemas.settings import Settings, load_settings
from adloom.schemas.times import parse_duration, parse_time
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import ErasureList, scrubbed
from adloom.streams.client import Messages, MessageSink, encode_messages
from adloom.streams.playback.recording import Recorded, Recording, read_recording
from adloom.streams.playback.replay_setup import Features, fold_history, replay_state

_BATCH = 8192
# Requests may be stamped out of order, so state is freed only now and then, and well behind the clock.
_EVICT_EVERY = 100_000
_EVICT_LAG_MS = 3_600_000


def replay(
    recording: Recording,
    project: Settings | str | Path = ".",
    *,
    features: str | Path | None = None,
    model: str | None = None,
    from_history: bool = False,
) -> list[dict[str, Any]]:
    """One result for each request of a recording: a file, or dicts shaped like its lines.

    `Replay` explains the options, and also gives the refused messages.
    """
    player = Replay(project, features=features, model=model, from_history=from_history)
    return [_plain(result) for result in player.play(read_recording(recording))]


class Replay(MessageSink):
    """Intake's checks and a worker's operators, fed by hand. The same input gives the same bytes.

    It has the project's features as written and its released model, or else the file `features` and the
    version `model`. It starts empty, or with `from_history` from all that was archived before the first
    event or request. `debug` gives every result its features. It writes nothing to the project.
    """

    def __init__(
        self,
        project: Settings | str | Path = ".",
        *,
        features: Features = None,
        model: str | None = None,
        from_history: bool = False,
        debug: bool = False,
    ) -> None:
        self._settings = settings = project if isinstance(project, Settings) else load_settings(project)
        self._state, self._releases = replay_state(settings, features, model)
        self._decoder = Decoder(settings.attributes, settings.intake)
        self._erased = ErasureList(Storage(settings), self._state.signer).read()
        self._early_stamps = EarlyStamps()
        self._repeats = Deduplicator(parse_duration(settings.intake.dedupe_horizon))
        self._awaits_history, self._debug = from_history, debug
        self._positions = Positions()
        self._cutover: Cutover | None = None
        self._now = self._logged_at = self._evicted_to = self._unevicted = self._sent = 0
        self._unread: list[Result] = []
        self.dead_letters: list[DeadLetter] = []

    @property
    def now(self) -> int:
        """The time, in epoch milliseconds, at which whatever is sent next arrives."""
        return self._now

    def set_time(self, moment: int | str | datetime) -> None:
        self._now = parse_time(moment)

    def advance(self, duration: str) -> None:
        self._now += parse_duration(duration)

    def rank(self, request: Mapping[str, Any] | None = None, /, **fields: Any) -> dict[str, Any]:
        """The result of one request, given as a dict or as keywords."""
        self._send("requests", {**(request or {}), **fields})
        return _plain(self._unread[-1])

    def results(self) -> list[dict[str, Any]]:
        """The results since the last call, with those that `rank_on` caused."""
        results, self._unread = self._unread, []
        return [_plain(result) for result in results]

    def play(
        self, messages: Iterable[Recorded], on_dead_letter: Callable[[DeadLetter], None] | None = None
    ) -> Iterator[Result]:
        """Take in messages as `read_recording` gives them. Refusals go to `dead_letters` by default."""
        refuse = on_dead_letter or self.dead_letters.append
        if self._awaits_history:
            messages = self._after_history(iter(messages))
        for topic, run in groupby(map(self._timed, messages), key=lambda timed: timed[0].topic):
            while batch := list(islice(run, 1 if topic == "requests" else _BATCH)):
                lines, times = [line for line, _ in batch], np.array([time for _, time in batch])
                if lines[0].error:
                    for line in lines:
                        refuse(DeadLetter(topic, 0, line.line, line.error or "", None, line.value))
                elif topic == "requests":
                    yield self._answer(lines[0].value, f"request-0-{lines[0].line}", int(times[0]))
                else:
                    yield from self._fold(cast(InputKind, topic), lines, times, refuse)

    def _send(self, topic: str, messages: Messages) -> int:
        values = [value for _, value in encode_messages(topic, messages)]
        numbered = enumerate(values, start=self._sent + 1)
        self._sent += len(values)
        self._unread += self.play(Recorded(n, topic, value, None, self._now) for n, value in numbered)
        return len(values)

    def _timed(self, message: Recorded) -> tuple[Recorded, int]:
        arrived_at = self._now if message.arrived_at is None else message.arrived_at
        self._now = max(self._now, arrived_at)
        return message, arrived_at

    def _after_history(self, messages: Iterator[Recorded]) -> Iterator[Recorded]:
        """Fold what came before the first event or request. An ad met twice does no harm."""
        head, start = [], None
        for message in messages:
            head.append(message)
            if message.topic in ("events", "requests"):
                start = message.arrived_at
                break
        history = fold_history(self._settings, self._state, self._repeats, start)
        self._positions, self._cutover = Positions(imports=history.imports), history.cutover
        self._logged_at, self._now = history.arrived_at, max(self._now, history.arrived_at)
        self._awaits_history = False
        return chain(head, messages)

    def _fold(
        self,
        topic: InputKind,
        lines: list[Recorded],
        times: NDArray[np.int64],
        refuse: Callable[[DeadLetter], None],
    ) -> Iterator[Result]:
        decoded = self._decoder.decode(
            topic,
            [line.value for line in lines],
            times,
            keys=[line.key for line in lines],
            partitions=[0] * len(lines),
            offsets=[line.line for line in lines],
        )
        if topic == "events":
            decoded = admit(decoded, self._state.catalog, 0, self._state.signer, self._cutover)
        for refusal in sorted(decoded.refusals, key=lambda refusal: refusal.index):
            line = lines[refusal.index]
            refuse(DeadLetter(topic, 0, line.line, refusal.reason, line.key, line.value))
        logged_at = np.maximum.accumulate(np.maximum(times, self._logged_at))
        self._logged_at, table = int(logged_at[-1]), decoded.table
        index = table.schema.get_field_index("logged_at")
        table = table.set_column(index, table.field(index), pa.array(logged_at[decoded.sources]))
        if topic == "events":
            yield from self._fold_events(self._repeats.fresh(table))
        else:
            self._state.fold(topic, self._early_stamps.amend(topic, table))

    def _fold_events(self, events: pa.Table) -> Iterator[Result]:
        """An event of a `rank_on` type is answered before any later one is folded."""
        rank_on = self._settings.rank_on
        triggers = np.flatnonzero(pc.is_in(events["type"], pa.array(rank_on, pa.string())).to_numpy())
        for start, stop in pairwise(sorted({0, *(triggers + 1).tolist(), len(events)})):
            stretch = events.slice(start, stop - start)
            self._state.fold_events(scrubbed("events", stretch, self._erased))
            for request in rank_requests(stretch, rank_on):
                yield self._answer(msgspec.json.encode(request), "", stretch["logged_at"][-1].as_py())
        self._unevicted += len(events)

    def _answer(self, value: bytes | None, default_id: str, arrived_at: int) -> Result:
        settings = self._settings
        request = parse_request(value, default_id, settings.attributes, settings.retrieval.k)
        request = self._erased.checked(request) if self._erased else request
        request = replace(request, debug=True) if self._debug else request
        if self._unevicted >= _EVICT_EVERY:
            self._evicted_to, self._unevicted = max(self._evicted_to, arrived_at - _EVICT_LAG_MS), 0
            self._state.evict(self._evicted_to)
        now = max(arrived_at, self._evicted_to)
        self._state.settle()
        return answer(self._state, [request], Stamp(now, self._positions, self._releases))[0].result


def _plain(result: Result) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(result), type=dict[str, Any])
