"""The engine's main loop: for each store in turn, fold the events and answer the queries between them.

Taking one store at a time keeps its hot keys in cache, and lets the misses of the next events overlap.
A group's stores come one after another, so each key's row is found once for them all.
"""

from typing import Any

import numpy as np

from adloom.kernels.intrinsics import pointer_to
from adloom.kernels.jit import compiled, inlined, outlined
from adloom.operators.features.kernels.answer import QUERY_RUN, answer, find_query_rows
from adloom.operators.features.kernels.fold import AHEAD, RUN, apply_common, apply_rest
from adloom.operators.features.kernels.frames import ARENA_TOP, ROWS, column
from adloom.operators.features.kernels.jobs import (
    CONDITION,
    END_READ,
    FIRST_READ,
    KEY,
    KEY_IS_LIST,
    QUERY_KEY,
    STAMP,
    STORE,
    TIME,
    VALUE,
    job_at,
    keys_of,
)
from adloom.operators.features.kernels.layout import FLOOR, GROUP, SKETCH, threshold
from adloom.operators.features.kernels.rows import add_rows
from adloom.operators.features.kernels.words import HIGHEST, NULL, Pointer, Words, count_below, words_at

# Where to carry on after growth, how many items were left in the scratch, and how many have their rows and
# have not.
JOB, ITEM, QUERY, LEFT, PLACED, UNPLACED, CURSOR_WORDS = range(7)


def scratch_words(events: int, list_items: int, queries: int) -> int:
    return SKETCH + RUN + events + 4 * max(events, list_items) + AHEAD + queries


@compiled
def advance(
    stores: Words,
    jobs: Words,
    reads: Words,
    events: Words,
    ids: Words,
    queries: Words,
    seen: Words,
    scratch: Words,
    cursor: Words,
) -> bool:
    """Query i sees the first `seen[i]` events. Returns False if the store at the cursor must grow first.

    `stores` has the addresses of the headers, and `ids` those of the event ids' offsets and bytes.
    """
    most = max(events[ROWS], events[ARENA_TOP])
    spare, leftovers = pointer_to(scratch, 0), pointer_to(scratch, SKETCH)
    passing = pointer_to(leftovers, RUN)
    # For each item: its event, its key, whether a store wants it, and the key's row.
    listed = item_events = pointer_to(passing, events[ROWS])
    item_keys, marks, rows = (
        pointer_to(listed, most),
        pointer_to(listed, 2 * most),
        pointer_to(listed, 3 * most),
    )
    query_rows = pointer_to(rows, most + AHEAD)
    condition = key = passed = count = group = query_key = -1
    oldest = _oldest(events, jobs[0, TIME]) if len(jobs) else HIGHEST
    at, query, left, placed = cursor[ITEM], cursor[QUERY], cursor[LEFT], cursor[PLACED]
    for index in range(cursor[JOB], len(jobs)):
        job = job_at(jobs, index)
        store, times = words_at(stores[job[STORE]]), column(events, job[TIME])[0]
        # Jobs are sorted by condition and key, so that neighbours share their list of items.
        if job[CONDITION] != condition:
            condition, key, passed = job[CONDITION], -1, _filter(job, events, passing)
        if job[KEY] != key:
            key, (item_events, count) = job[KEY], _list_items(job, events, passing, passed, listed, item_keys)
        if store[GROUP] != group:
            group, query_key, placed = store[GROUP], -1, placed if group < 0 else 0
            if placed < count:
                step = _mark(stores, jobs, index, events, oldest, item_events, count, marks)
                placed = add_rows(words_at(group), item_keys, marks, step, placed, count, rows, spare)
                for i in range(count, count + AHEAD):
                    rows[i] = 0
        asked = queries[ROWS] if job[FIRST_READ] < job[END_READ] and placed == count else 0
        if asked and job[QUERY_KEY] != query_key:
            query_key = job[QUERY_KEY]
            find_query_rows(store, job, queries, query_rows, spare)

        columns, items, must_grow = _columns(job, events), (item_events, rows), placed < count
        while not must_grow and (left or at < count or query < asked):
            before = seen[query] if query < asked else events[ROWS]
            if left or (at < count and item_events[at] < before):
                if not left:
                    end = at + count_below(pointer_to(item_events, at), 1, min(count - at, RUN), before)
                    left, at = apply_common(store, columns, items, at, end, leftovers), end
                left = apply_rest(store, columns, items, leftovers, left, times, ids, spare)
                must_grow = left > 0
            else:
                end, unseen = query + 1, item_events[at] if at < count else events[ROWS]
                while end < min(asked, query + QUERY_RUN) and seen[end] <= unseen:
                    end += 1
                answer(store, job, reads, queries, query_rows, query, end)
                query = end
        if must_grow:
            cursor[JOB], cursor[ITEM], cursor[QUERY], cursor[LEFT] = index, at, query, left
            cursor[PLACED], cursor[UNPLACED] = placed, count - placed
            return False
        at = query = 0
    return True


@inlined
def _columns(job: Pointer, events: Words) -> tuple[Pointer, Pointer, int]:
    """The events' stamps, their values, and the step from one value to the next."""
    values, stride = column(events, job[VALUE])
    return column(events, job[STAMP])[0], values, stride


@inlined
def _oldest(events: Words, slot: int) -> int:
    times, oldest = column(events, slot)[0], HIGHEST
    for event in range(events[ROWS]):
        oldest = min(oldest, times[event])
    return oldest


@inlined
def _filter(job: Pointer, events: Words, passing: Pointer) -> int:
    """List the events that meet the condition."""
    conditions, step = column(events, job[CONDITION])
    times = column(events, job[TIME])[0]
    passed = 0
    for event in range(events[ROWS]):  # no branch, since which events pass is not predictable
        passing[passed] = event
        passed += (conditions[event * step] == 1) & (times[event] != NULL)
    return passed


@outlined
def _list_items(
    job: Pointer, events: Words, passing: Pointer, passed: int, listed: Pointer, item_keys: Pointer
) -> tuple[Pointer, int]:
    """List those events once under each of their keys. Returns the items' events, and their number."""
    keys, step = column(events, job[KEY])
    if not job[KEY_IS_LIST]:
        nulls = 0
        for i in range(passed):
            item_keys[i] = key = keys[passing[i] * step]
            nulls += key == NULL
        if not nulls:
            return passing, passed
    count = 0
    for i in range(passed):
        own, length = keys_of(job, events, pointer_to(keys, passing[i] * step))
        for j in range(length):
            first = 0
            while own[first] != own[j]:
                first += 1
            listed[count], item_keys[count] = passing[i], own[j]
            count += (first == j) & (own[j] != NULL)
    return listed, count


@inlined
def _mark(
    stores: Words,
    jobs: Words,
    first: int,
    events: Words,
    oldest: int,
    item_events: Pointer,
    count: int,
    marks: Pointer,
) -> Any:
    """Mark the items that some store of the group will take, so that no other's key gets a row.

    Returns the step from one mark to the next, which is 0 where one stands for all.
    """
    group, end = words_at(stores[jobs[first, STORE]])[GROUP], first
    while end < len(jobs) and words_at(stores[jobs[end, STORE]])[GROUP] == group:
        store, (values, stride) = words_at(stores[jobs[end, STORE]]), column(events, jobs[end, VALUE])
        if not stride and values[0] != NULL and threshold(store, oldest) >= store[FLOOR]:
            marks[0] = 1
            return np.int64(0)
        end += 1
    for i in range(count):
        marks[i] = 0
    for index in range(first, end):
        stamps, values, stride = _columns(job_at(jobs, index), events)
        floor = words_at(stores[jobs[index, STORE]])[FLOOR]
        for i in range(count):
            marks[i] |= (values[item_events[i] * stride] != NULL) & (stamps[item_events[i]] >= floor)
    return np.int64(1)
