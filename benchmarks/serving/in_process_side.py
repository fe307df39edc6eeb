"""One side of `in_process`, run by path with that side's `adloom`. Tables and requests come on stdin."""

import gc
import pickle
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import msgspec

from adloom.operators.stopwatch import Stopwatch
from adloom.schemas.requests import CheckedRequest, parse_request
from adloom.schemas.settings import Settings, load_settings


class Released:
    def __init__(self, settings: Settings, stopwatch: Stopwatch) -> None:
        from adloom.streams.replay_setup import replay_engine

        self.state, _ = replay_engine(settings, None, None)
        self.state.stopwatch = stopwatch

    def fold(self, kind: str, table: Any) -> None:
        getattr(self.state, f"fold_{kind}")(table)

    def finish_loading(self) -> None:
        pass

    def answer(self, request: CheckedRequest, now: int) -> tuple[Any, Any]:
        (answered,) = self.state.answer([request], now)
        return answered.result, answered.retrieval


class Current:
    def __init__(self, settings: Settings, stopwatch: Stopwatch) -> None:
        from adloom.operators import answers, pipeline
        from adloom.streams.playback.replay_setup import replay_state

        self.state, _ = replay_state(settings, None, None)
        self.fold = self.state.fold
        self._answer = lambda request, now: pipeline.answer(
            self.state, [request], answers.Stamp(now), stopwatch
        )

    def finish_loading(self) -> None:
        from adloom.operators.tasks import run_now

        self.state.settle()
        while task := self.state.index.maintenance():
            run_now(task)

    def answer(self, request: CheckedRequest, now: int) -> tuple[Any, Any]:
        (answered,) = self._answer(request, now)
        return answered.result, answered.retrieval()


def main(name: str, root: str) -> None:
    settings, stopwatch = (
        load_settings(root, {"retrieval.threads": 1, "device": "cpu"}),
        Stopwatch(time.perf_counter),
    )
    side = {"released": Released, "current": Current}[name](settings, stopwatch)
    while True:
        kind, body = pickle.load(sys.stdin.buffer)
        if kind != "requests":
            side.fold(kind, body)
            continue
        side.finish_loading()
        gc.freeze()  # as a worker does
        now, results, stages, began = body[0], [], Counter(), time.process_time()
        for data in body[1]:
            request = parse_request(data, "", settings.attributes, settings.retrieval.k)
            stopwatch.start()
            result, retrieval = side.answer(request, now)
            msgspec.json.encode(result)
            msgspec.json.encode(retrieval)
            results.append(result)
            stages.update(stopwatch.seconds)
        spent = time.process_time() - began
        shown = [[(ad.ad_id, ad.price_micros) for ad in result.ads] for result in results]
        pickle.dump((spent, stages, shown), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    with suppress(EOFError):
        main(*sys.argv[1:])
