"""Names that are nearly those of a field about money. Ignoring one would mean a default bid, or no budget."""

import re
from collections.abc import Container, Iterable
from difflib import get_close_matches
from functools import lru_cache

_UNIT = "(amount|price|value)?(in)?(micros?|cents?|dollars|euros|usd|eur|gbp)?"
_LIMIT = "(budget|(spend|budget)?(cap|limit))"
_DAILY, _LIFETIME = _BUDGETS = "daily_budget_micros", "lifetime_budget_micros"
# Each field, with what it is called elsewhere, in lower case and letters alone.
_OTHER_NAMES = {
    "ads": {
        "bid_micros": f"(max|maximum|default)?(bid|cpc|cpm|(cost|price)perclick)(bid)?{_UNIT}",
        "bid_type": "(bid|bidding|billing|pricing|charge|cost)(type|model)",
    },
    "campaigns": {
        _DAILY: f"(max)?((daily|day){_LIMIT}|budget(daily|perday)){_UNIT}",
        _LIFETIME: f"(max)?((lifetime|total){_LIMIT}|budget(lifetime|total)){_UNIT}",
        "timezone": "tz",
        "pacing": "pace",
    },
}
_RESPELT = {
    "campaignid": "campaign_id",
    "status": "status",
}  # or an ad escapes a budget or a pause
_ANY_BUDGET = f"(max|campaign|weekly|monthly)?(budget|(budget|spend)(cap|limit)){_UNIT}"
_MISSPELT = 0.88  # of difflib's likeness: a letter or two
# Words that make a name with "bid" or "budget" in it something other than the amount that is offered.
_ABOUT = {"id", "name", "type", "status", "strategy", "modifier", "adjustment", "share", "period", "method"}
_ABOUT |= {"remaining", "spent", "used", "estimated", "suggested", "at", "date", "is", "has"}


def near_miss(kind: str, unknown: Iterable[str], given: Container[str]) -> str | None:
    """What to tell the sender, if one of the unknown names stands for a field that is not `given`."""
    for name in unknown if kind in _OTHER_NAMES else ():
        if (meant := _meant(kind, name[:64])) and not any(field in given for field in meant):
            unit = ", in millionths of the currency's unit" if meant[0].endswith("_micros") else ""
            return f"{name[:64]!r} is not a field; did you mean {' or '.join(map(repr, meant))}{unit}?"
    return None


@lru_cache(maxsize=4096)
def _meant(kind: str, name: str) -> tuple[str, ...]:
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    letters, fields = "".join(words), _OTHER_NAMES[kind]
    if letters in _RESPELT:
        return (_RESPELT[letters],)
    for field, others in fields.items():
        if re.fullmatch(others, letters):
            return (field,)
    if kind == "campaigns" and re.fullmatch(_ANY_BUDGET, letters):
        return _BUDGETS
    spellings = {each.replace("_", ""): f for f in fields for each in (f, f.removesuffix("_micros"))}
    close = tuple(spellings[each] for each in get_close_matches(letters, spellings, 1, _MISSPELT))
    return close or (() if words[-1:] == ["currency"] and "in" not in words else _by_words(kind, set(words)))


def _by_words(kind: str, words: set[str]) -> tuple[str, ...]:
    if words & _ABOUT:
        return ()
    if kind == "ads":
        is_offered = words & {"bid", "bids"} or (words & {"cpc", "cpm", "cpa"} and words & {"max", "target"})
        return ("bid_micros",) if is_offered else ()
    if not words & {"budget", "budgets"} and not ("spend" in words and words & {"max", "limit", "cap"}):
        return ()
    return (
        (_DAILY,) if words & {"daily", "day"} else (_LIFETIME,) if words & {"total", "lifetime"} else _BUDGETS
    )
