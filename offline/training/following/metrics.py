"""What a following process tells Prometheus."""

from prometheus_client import Counter, Gauge

updates = Counter("adloom_follow_updates", "Models learnt, by what became of them.", ["outcome"])
failures = Counter("adloom_follow_failures", "Updates that ended in an error.")
rows = Counter("adloom_follow_rows", "Rows learnt.")
refusals = Gauge("adloom_follow_refusals_in_a_row", "Models refused since the last that passed the checks.")
learnt_until = Gauge(
    "adloom_follow_learnt_until_seconds", "The time up to which the newest model has learnt."
)
log_loss = Gauge("adloom_follow_log_loss", "On the last period, before it was learnt.")
calibration = Gauge("adloom_follow_calibration", "Predicted over observed clicks, likewise.")

for _outcome in ("released", "refused", "held"):
    updates.labels(_outcome)
