"""Positions that Kafka no longer holds, as sentences with their cause and cure."""

from adloom.streams.kafka.reader import Offsets, Partition


def lost_input(positions: Offsets, starts: Offsets, ends: Offsets) -> list[str]:
    """What is wrong with intake's positions, given each partition's first offset and its end."""
    problems = []
    for topic in sorted({topic for topic, _ in positions}):
        own = {key: at for key, at in sorted(positions.items()) if key[0] == topic and at >= 0}
        if ahead := [key for key, at in own.items() if at > ends[key]]:
            places = _listed({key: f"{own[key]}, and it ends at {ends[key]}" for key in ahead})
            problems.append(
                f"Intake's offset is past the end of {topic} ({places}), so Kafka has lost records or the "
                "offset was set wrongly: restore them, or go on from the end with "
                "`adloom run --skip-lost-input`."
            )
        if behind := [key for key, at in own.items() if at < starts[key]]:
            places = _listed({key: f"offsets {own[key]} to {starts[key] - 1}" for key in behind})
            problems.append(
                f"{sum(starts[key] - own[key] for key in behind):,} records of {topic} expired or were "
                f"deleted before intake read them ({places}): raise the topic's retention.ms, and go on "
                "without them with `adloom run --skip-lost-input`."
            )
    return problems


def _listed(details: dict[Partition, str]) -> str:
    return "; ".join(f"partition {partition}: {detail}" for (_, partition), detail in details.items())
