"""Intake's Prometheus metrics. Counters move only when a transaction has committed."""

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

MESSAGES = Counter("adloom_intake_messages", "Messages read from an input topic.", ["topic"])
DEAD_LETTERS = Counter("adloom_dead_letters", "Messages refused.", ["topic", "reason"])
EVENTS = Counter("adloom_intake_events_logged", "Events written to the log.")
REPEATS = Counter("adloom_intake_events_repeated", "Events dropped because their id was seen before.")
UNKNOWN_ADS = Counter("adloom_intake_events_unknown_ad", "Logged events whose ad the catalogue did not hold.")
DECISIONS = Counter("adloom_intake_decisions", "Logged events with a decision_id, by verdict.", ["status"])
STEP_SECONDS = Histogram(
    "adloom_intake_batch_seconds", "Time to process one batch.", ["step"], buckets=_SECONDS
)
DELAY_SECONDS = Histogram(
    "adloom_intake_delay_seconds",
    "From Kafka's timestamp to the log, for a batch's oldest event.",
    buckets=_SECONDS,
)
LAG = Gauge("adloom_intake_lag_messages", "Offsets not yet read in the partitions owned.", ["step"])
PARTITIONS = Gauge("adloom_intake_partitions", "Partitions that this process owns.", ["step"])
TURN_TIME = Gauge(
    "adloom_intake_turn_timestamp_seconds", "When a step last got through a batch, or found none.", ["step"]
)
RETRIES = Counter("adloom_intake_retries", "Times that a step went back to its last commit.", ["step"])
DEDUPE_BYTES = Gauge("adloom_intake_dedupe_bytes", "Memory of the sets of event ids.")
ARCHIVED = Counter("adloom_archive_rows", "Rows written to the archive.", ["dataset"])
ARCHIVE_FAILURES = Counter("adloom_archive_failures", "Failed writes to data_dir; they are tried again.")
ARCHIVE_DELAY = Gauge("adloom_archive_delay_seconds", "How long rows have waited on a failing data_dir.")
