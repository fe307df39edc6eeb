"""The engine's main loop: for each store in turn, fold the events and answer the queries between them.

Taking one store at a time keeps its hot keys in cache, and lets the misses of the next events overlap.
"""

from typing import Any

from adloom.kernels.intrinsics import pointer_to, prefetch
from adloom.kernels.jit import compiled, inlined, outlined
from adloom.operators.features.kernels.evaluate import ARENA, ROWS, column
from adloom.operators.features.kernels.fold import (
    AHEAD,
    ITEM_KEY,
    ITEM_WORDS,
    ROW,
    RUN,
    STEP_WORDS,
    apply_common,
    apply_rest,
    locate,
)
from adloom.operators.features.kernels.layout import (
    CAPACITY,
    KEYS,
    SKETCH,
    cells_of,
    entry_at,
    find,
    free_entries,
    home,
    threshold,
)
from adloom.operators.features.kernels.read import read, read_newest
from adloom.operators.features.kernels.words import (
    LIST_BITS,
    LIST_LENGTH,
    NULL,
    Pointer,
    Words,
    count_below,
    words_at,
)

# A job is one store's number, its slots in the events' and the queries' frames, and its range of reads.
STORE, KEY_IS_LIST, CONDITION, KEY, VALUE, TIME, QUERY_KEY, QUERY_TIME, FIRST_READ, END_READ = range(10)

# A read is one window, and the slot that it fills.
TARGET, WINDOW, MODE = range(3)
PLAIN, MEAN, NEWEST = range(3)

# Where to carry on after a store has grown, and how many steps were left in the scratch.
JOB, ITEM, QUERY, LEFT, CURSOR_WORDS = range(5)

_QUERIES_AHEAD = 12  # between asking for an entry and reading it
_SALT = 0x2545F4914F6CDD1D  # keeps the key of `by()`, which is 0, from looking like an empty entry


def scratch_words(rows: int, list_items: int) -> int:
    return SKETCH + RUN * STEP_WORDS + rows + ITEM_WORDS * (max(rows, list_items) + AHEAD)


@compiled
def advance(
    stores: Words,
    jobs: Words,
    reads: Words,
    events: Words,
    ids: Words,
    queries: Words,
    seen: Words,
    scratch: int,
    cursor: Words,
) -> bool:
    """Query i sees the first `seen[i]` events. Returns False if the store at the cursor must grow first.

    `stores` has the addresses of the headers, and `ids` those of the event ids' offsets and bytes.
    """
    steps = pointer_to(words_at(scratch), SKETCH)
    rows = pointer_to(steps, RUN * STEP_WORDS)
    items = pointer_to(rows, events[ROWS])
    condition = key = passed = count = -1
    at, query, left = cursor[ITEM], cursor[QUERY], cursor[LEFT]
    for index in range(cursor[JOB], len(jobs)):
        job = pointer_to(words_at(jobs.ctypes.data), index * jobs.shape[1])
        store = words_at(stores[job[STORE]])
        # Jobs are sorted by condition and key, so that neighbours share their list of items.
        if job[CONDITION] != condition:
            condition, key, passed = job[CONDITION], -1, _filter(job, events, rows)
        if job[KEY] != key:
            key, count = job[KEY], _list_items(job, events, rows, passed, items)
        asked = 0
        if job[FIRST_READ] < job[END_READ]:
            asked = queries[ROWS] if column(queries, reads[job[FIRST_READ], TARGET])[1] else 1

        values, stride = column(events, job[VALUE])
        times = column(events, job[TIME])[0]

        while left or at < count or query < asked:
            before = seen[query] if query < asked else events[ROWS]
            run = pointer_to(items, at * ITEM_WORDS)
            if left or (at < count and run[ROW] < before):
                must_grow = free_entries(store) < 1
                if not left and not must_grow:
                    # Each item may take an entry, and a search needs an empty one to end at.
                    length = min(count - at, RUN, store[CAPACITY] - store[KEYS] - 1)
                    length = count_below(pointer_to(run, ROW), ITEM_WORDS, length, before)
                    found, at = locate(store, run, length, times, values, stride, steps), at + length
                    left = apply_common(store, steps, found, values, stride)
                left = apply_rest(store, steps, left, times, values, stride, ids, words_at(scratch))
                if left or must_grow:
                    cursor[JOB], cursor[ITEM], cursor[QUERY], cursor[LEFT] = index, at, query, left
                    return False
            else:
                _answer(store, job, reads, queries, query, asked)
                query += 1
        at = query = 0
    return True


@inlined
def _filter(job: Pointer, events: Words, rows: Pointer) -> int:
    """List the events that meet the condition."""
    conditions, step = column(events, job[CONDITION])
    times = column(events, job[TIME])[0]
    passed = 0
    for row in range(events[ROWS]):  # no branch, since which events pass is not predictable
        rows[passed] = row
        passed += (conditions[row * step] == 1) & (times[row] != NULL)
    return passed


@inlined
def _list_items(job: Pointer, events: Words, rows: Pointer, passed: int, items: Pointer) -> int:
    """List those events once under each of their keys."""
    keys, step = column(events, job[KEY])
    count = 0
    if not job[KEY_IS_LIST]:
        for i in range(passed):
            item, key = pointer_to(items, count * ITEM_WORDS), keys[rows[i] * step]
            item[ROW], item[ITEM_KEY] = rows[i], key ^ _SALT
            count += key != NULL
        return count
    for i in range(passed):
        row = rows[i]
        own, length = _keys(job, events, pointer_to(keys, row * step))
        for j in range(length):
            first = 0
            while own[first] != own[j]:
                first += 1
            if first == j and own[j] != NULL:
                item = pointer_to(items, count * ITEM_WORDS)
                item[ROW], item[ITEM_KEY] = row, own[j] ^ _SALT
                count += 1
    return count


@inlined
def _keys(job: Pointer, frame: Words, key: Pointer) -> tuple[Pointer, int]:
    """A row's keys and their number."""
    if not job[KEY_IS_LIST]:
        return key, 1
    return pointer_to(words_at(frame[ARENA]), key[0] >> LIST_BITS), 0 if key[0] == NULL else key[
        0
    ] & LIST_LENGTH


@outlined
def _answer(store: Pointer, job: Pointer, reads: Any, queries: Words, query: int, asked: int) -> None:
    """Find the query's key once, and read every window of it."""
    arena = words_at(queries[ARENA])
    keys, key_step = column(queries, job[QUERY_KEY])
    times, time_step = column(queries, job[QUERY_TIME])
    if query + _QUERIES_AHEAD < asked:
        prefetch(entry_at(store, home(store, keys[(query + _QUERIES_AHEAD) * key_step] ^ _SALT)), 0)
    time = times[query * time_step]
    own, count = _keys(job, queries, pointer_to(keys, query * key_step))
    for i in range(count):
        key = own[i] ^ _SALT  # a null key finds nothing, since none is ever folded
        cells, length, _ = cells_of(store, entry_at(store, find(store, key, home(store, key))))
        for each in range(job[FIRST_READ], job[END_READ]):
            target = pointer_to(column(queries, reads[each, TARGET])[0], query)
            since = threshold(store, time - reads[each, WINDOW])
            if reads[each, MODE] == NEWEST:
                found = read_newest(cells, length, since, pointer_to(arena, target[0] >> LIST_BITS))
                target[0] = target[0] & ~LIST_LENGTH | found
                continue
            if job[KEY_IS_LIST]:
                target = pointer_to(arena, (target[0] >> LIST_BITS) + i)
            target[0] = (
                NULL if time == NULL else read(store, cells, length, since, time, reads[each, MODE] == MEAN)
            )
