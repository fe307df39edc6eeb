"""Each process's memory over twenty minutes of steady load, with horizons short enough to be reached."""

import re
import statistics
import time

import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.features.lifecycle import release_features
from adloom.offline.simulator import Simulator
from adloom.schemas.settings import Settings
from adloom.storage.clock import now_ms
from benchmarks.harness import note
from benchmarks.pipeline.bench import Bench, resident_mib
from benchmarks.pipeline.load import percentile
from benchmarks.pipeline.serving import USERS, start_service

RATE = 100  # requests a second
_ADS, _SAMPLES = 200_000, 20
_HORIZON, _HORIZON_MS = "1m", 60_000
_HORIZONS = (
    "intake.dedupe_horizon",
    "auction.cap_memory",
    "auction.decision_lifetime",
    "feature_store.keep_warm",
    "worker.snapshot_every",
)


class _ShortCaps(Simulator):
    def ads(self, start: int = 0, stop: int | None = None) -> pa.Table:
        ads = super().ads(start, stop)
        windows = pc.min_element_wise(ads["cap_window_ms"], _HORIZON_MS, skip_nulls=False)
        return ads.set_column(ads.schema.get_field_index("cap_window_ms"), "cap_window_ms", windows)


def _shorten_windows(settings: Settings) -> None:
    """The model goes on reading the long windows that it was trained on, so both are kept."""
    file = settings.features_path
    file.write_text(re.sub(r'window="\w+"', f'window="{_HORIZON}"', file.read_text()))
    release_features(settings)


def soak(bench: Bench, rate: int) -> None:
    sim = _ShortCaps(users=USERS, ads=bench.sized(_ADS), end=now_ms())
    own = dict.fromkeys(_HORIZONS, _HORIZON)
    with start_service(bench, "soak", sim, rate, own=own, prepare=_shorten_windows) as service:
        nodes = {node.role: node for node in service.deployment.nodes}
        memory: dict[str, list[int]] = {role: [] for role in nodes}
        waits, not_ok = [], 0
        started, period_s = time.monotonic(), bench.sized(60)
        for sample in range(1, _SAMPLES + 1):
            # By the clock, since a worker that is behind answers for a while after the last request.
            trial = service.run(rate, max(started + sample * period_s - time.monotonic(), 1))
            waits, not_ok = waits + trial.latency_ms, not_ok + trial.not_ok
            for role, node in nodes.items():
                memory[role].append(round(resident_mib(node.process.pid)))
            held = {
                part: nodes["worker"].metric("adloom_state_bytes", part=part)
                for part in ("features", "ledger", "index")
            } | {"dedupe": nodes["intake"].metric("adloom_intake_dedupe_bytes")}
            parts = {part: round(size / 2**20, 1) for part, size in held.items()}
            resident = {role: mib[-1] for role, mib in memory.items()}
            note(f"{sample} of {_SAMPLES}, in MiB: {resident | parts}")
        events = nodes["worker"].metric("adloom_events_folded_total")
    bench.figures |= {
        **{f"soak_{role}_mib": mib for role, mib in memory.items()},
        **{f"soak_{part}_mib": mib for part, mib in parts.items()},
        "soak_events": round(events),
        "soak_request_p99_ms": percentile(waits, 99),
        "soak_requests_not_ok": not_ok,
    }
    quarter = _SAMPLES // 4
    growths = (
        statistics.median(mib[-quarter:]) / statistics.median(mib[-2 * quarter : -quarter])
        for mib in memory.values()
    )
    bench.ratios["soak_memory_growth"] = round(max(growths), 3)
