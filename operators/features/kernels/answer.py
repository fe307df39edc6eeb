"""The answers to a frame of queries, one store at a time."""

from typing import Any

import numpy as np

from adloom.kernels.intrinsics import pointer_to, prefetch
from adloom.kernels.jit import compiled, inlined, outlined
from adloom.operators.features.kernels.frames import ARENA, ROWS, column
from adloom.operators.features.kernels.jobs import (
    AGE,
    ARGUMENT,
    END_READ,
    FIRST_READ,
    KEY_IS_LIST,
    LIST,
    MEAN,
    MODE,
    OFFSET,
    QUERY_KEY,
    QUERY_TIME,
    STORE,
    TARGET,
    WINDOW,
    job_at,
    keys_of,
)
from adloom.operators.features.kernels.layout import (
    COUNT,
    FIRST,
    FREQUENT,
    GROUP,
    KIND,
    LENGTH,
    UNIT,
    WIDTH,
    block_at,
    cells_of,
    entry_at,
    threshold,
)
from adloom.operators.features.kernels.merge import read_tiles, read_top
from adloom.operators.features.kernels.read import read, read_count, read_newest
from adloom.operators.features.kernels.rows import KEY_RUN, fetch_row, find_rows, row_of
from adloom.operators.features.kernels.words import (
    LIST_BITS,
    LIST_LENGTH,
    NULL,
    Pointer,
    Words,
    as_float,
    count_below,
    words_at,
)

QUERY_RUN = 256  # queries; the cells that they read stay in cache from one window to the next
_AHEAD = 8  # queries between asking for an entry, asking for its cells, and reading them


@compiled
def look_up(stores: Words, jobs: Words, reads: Words, queries: Words, scratch: Words) -> None:
    """Make the jobs' reads. `scratch` has `KEY_RUN` words, and one for each query."""
    rows, group, query_key = pointer_to(scratch, KEY_RUN), -1, -1
    for index in range(len(jobs)):
        job = job_at(jobs, index)
        store = words_at(stores[job[STORE]])
        if store[GROUP] != group or job[QUERY_KEY] != query_key:
            group, query_key = store[GROUP], job[QUERY_KEY]
            find_query_rows(store, job, queries, rows, pointer_to(scratch, 0))
        for first in range(0, queries[ROWS], QUERY_RUN):
            answer(store, job, reads, queries, rows, first, min(first + QUERY_RUN, queries[ROWS]))


@inlined
def find_query_rows(store: Pointer, job: Pointer, queries: Words, rows: Pointer, scratch: Pointer) -> None:
    """The row of each query's key, unless that is a list."""
    keys, step = column(queries, job[QUERY_KEY])
    if not step:
        for query in range(queries[ROWS]):
            rows[query] = row_of(words_at(store[GROUP]), keys[0])
    elif not job[KEY_IS_LIST]:
        find_rows(words_at(store[GROUP]), keys, queries[ROWS], rows, scratch)


@outlined
def answer(
    store: Pointer, job: Pointer, reads: Any, queries: Words, rows: Pointer, first: int, end: int
) -> None:
    """Read every window for the queries from `first` to `end`."""
    arena = words_at(queries[ARENA])
    keys, key_step = column(queries, job[QUERY_KEY])
    times = column(queries, job[QUERY_TIME])[0]
    if job[KEY_IS_LIST]:
        _fetch_listed(store, job, queries, first, end)
    else:
        _fetch(store, rows, first, end, queries[ROWS])
    # Counts at one time, as for a request's candidates, are most reads, so they have a loop of their own.
    is_plain_count = store[KIND] == COUNT and not job[KEY_IS_LIST] and times[first] != NULL
    for query in range(first, end):
        is_plain_count &= times[query] == times[first]
    for each in range(job[FIRST_READ], job[END_READ]):
        targets, mode = column(queries, reads[each, TARGET])[0], reads[each, MODE]
        window, offset, argument = reads[each, WINDOW], reads[each, OFFSET], reads[each, ARGUMENT]
        time, since = times[first], threshold(store, times[first] - window)
        if is_plain_count and not offset:
            for query in range(first, end):
                cells, length, _ = cells_of(store, entry_at(store, rows[query]))
                targets[query] = read_count(cells, length, since, store[UNIT] - 1)
            continue
        for query in range(first, end):
            if times[query] != time:
                time, since = times[query], threshold(store, times[query] - window)
            own, count = keys_of(job, queries, pointer_to(keys, query * key_step))
            target = pointer_to(targets, query)
            if job[KEY_IS_LIST]:
                target = pointer_to(arena, target[0] >> LIST_BITS)
            for i in range(count):
                row = row_of(words_at(store[GROUP]), own[i]) if job[KEY_IS_LIST] else rows[query]
                cells, length, _ = cells_of(store, entry_at(store, row))
                if offset:
                    length = count_below(cells, store[WIDTH], length, threshold(store, time - offset))
                if mode == LIST:
                    items = pointer_to(arena, target[0] >> LIST_BITS)
                    if store[KIND] == FREQUENT:
                        found = read_top(store, cells, length, since, argument, items)
                    else:
                        found = read_newest(cells, length, since, argument, items)
                    target[0] = target[0] & ~LIST_LENGTH | found
                elif time == NULL:
                    target[i] = NULL
                elif store[KIND] >= FIRST:
                    target[i] = read_tiles(store, cells, length, since, argument)
                else:
                    word = read(store, cells, length, since, time, mode == MEAN)
                    target[i] = time - np.int64(as_float(word)) if mode == AGE and word != NULL else word


@inlined
def _fetch_listed(store: Pointer, job: Pointer, queries: Words, first: int, end: int) -> None:
    keys, step = column(queries, job[QUERY_KEY])
    for query in range(first, end):
        own, count = keys_of(job, queries, pointer_to(keys, query * step))
        for i in range(count):
            fetch_row(words_at(store[GROUP]), own[i])


@inlined
def _fetch(store: Pointer, rows: Pointer, first: int, end: int, asked: int) -> None:
    """Ask for the entries of later queries, and for the cells of nearer ones."""
    for query in range(first + 2 * _AHEAD if first else 0, min(end + 2 * _AHEAD, asked)):
        prefetch(entry_at(store, rows[query]), 0)
    for query in range(first + _AHEAD if first else 0, min(end + _AHEAD, asked)):
        reference = min(entry_at(store, rows[query])[0], 0)
        prefetch(block_at(store, reference), 0)
        prefetch(block_at(store, reference), (reference & LENGTH) * store[WIDTH] - 1)
