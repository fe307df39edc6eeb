"""One key's ten windowed values, kept the cheapest way that a per-message framework allows.

All ten live in one small state, so that a peer reads and writes once per key and event. Windows are sums
of tiles, added up only when asked for, as in adloom.
"""

HOUR = 3_600_000
WINDOWS = {"1h": (HOUR, HOUR // 12), "24h": (24 * HOUR, HOUR), "7d": (168 * HOUR, HOUR)}  # length and hop
_KEPT = (WINDOWS["1h"], WINDOWS["7d"])


def add(state, type_, timestamp, value):
    """A state is a list of tiles for each hop, and a tile is [start, impressions, clicks, sum, largest]."""
    state = state or [[], []]
    for tiles, (length, hop) in zip(state, _KEPT, strict=True):
        start = timestamp - timestamp % hop
        for tile in reversed(tiles):
            if tile[0] == start:
                break
        else:
            tile = [start, 0, 0, 0.0, None]
            tiles[:] = [*(old for old in tiles if old[0] >= start - length), tile]
        if type_ == "impression":
            tile[1] += 1
        elif type_ == "click":
            tile[2] += 1
        elif type_ == "conversion" and value is not None:
            tile[3] += value
            tile[4] = value if tile[4] is None else max(tile[4], value)
    return state


def values(state, now):
    found = {}
    for window, (length, hop) in WINDOWS.items():
        tiles = [tile for tile in (state or [[], []])[hop == HOUR] if tile[0] >= (now - length) // hop * hop]
        for column, name in enumerate(["impressions", "clicks", "value"], 1):
            found[f"{name}_{window}"] = sum(tile[column] for tile in tiles)
        if window == "24h":
            found["largest_24h"] = max((tile[4] for tile in tiles if tile[4] is not None), default=None)
    return found
