"""The one loop over state: for each store in turn, fold the events and answer the queries between them.

Taking one store at a time keeps its hot keys in cache, and lets the misses of the next events overlap.
"""

from typing import Any

from adloom.operators.features.kernels.evaluate import ARENA, ROWS, column
from adloom.operators.features.kernels.layout import (
    LENGTH,
    SKETCH,
    WIDTH,
    block_at,
    cells_of,
    entry_at,
    find,
    home,
    threshold,
)
from adloom.operators.features.kernels.read import read, read_newest
from adloom.operators.features.kernels.update import update
from adloom.operators.features.kernels.words import (
    LIST_BITS,
    LIST_LENGTH,
    NULL,
    Pointer,
    Words,
    as_bytes,
    helper,
    kernel,
    offset,
    pointer,
    prefetch,
)

# A job is one store's number, its slots in the events' and the queries' frames, and its range of reads.
STORE, KEY_IS_LIST, CONDITION, KEY, VALUE, TIME, QUERY_KEY, QUERY_TIME, FIRST_READ, END_READ = range(10)

# A read is one window, and the slot that it fills.
TARGET, WINDOW, MODE = range(3)
PLAIN, MEAN, NEWEST = range(3)

# Where to carry on after a store has grown.
JOB, ITEM, QUERY = range(3)

# An item is an event under one key. PLACE is how far the search for that key has come.
_ROW, _ITEM_KEY, _PLACE, _ITEM_WORDS = range(4)

_AHEAD = 12  # items between asking for memory and using it
_SALT = 0x2545F4914F6CDD1D  # keeps the key of `by()`, which is 0, from looking like an empty entry


def scratch_words(rows: int, list_items: int) -> int:
    return SKETCH + rows + _ITEM_WORDS * max(rows, list_items)


@kernel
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
    rows = offset(pointer(scratch), SKETCH)
    items = offset(rows, events[ROWS])
    id_offsets, id_bytes = pointer(ids[0]), as_bytes(pointer(ids[1]))
    for index in range(cursor[JOB], len(jobs)):
        job = offset(pointer(jobs.ctypes.data), index * jobs.shape[1])
        store, at, query = pointer(stores[job[STORE]]), cursor[ITEM], cursor[QUERY]
        values, value_step = column(events, job[VALUE])
        times = column(events, job[TIME])[0]
        count = _select(store, job, events, rows, items)
        asked = 0
        if job[FIRST_READ] < job[END_READ]:
            asked = queries[ROWS] if column(queries, reads[job[FIRST_READ], TARGET])[1] else 1

        while at < count or query < asked:
            item = offset(items, at * _ITEM_WORDS)
            if query < asked and (at == count or seen[query] <= item[_ROW]):
                _answer(store, job, reads, queries, query, asked)
                query += 1
                continue
            _fetch_ahead(store, item, count - at)
            row, key = item[_ROW], item[_ITEM_KEY]
            id_ = id_bytes, id_offsets[row], id_offsets[row + 1] - id_offsets[row]
            entry = entry_at(store, find(store, key, item[_PLACE]))
            if not update(store, entry, key, times[row], values[row * value_step], id_, pointer(scratch)):
                cursor[JOB], cursor[ITEM], cursor[QUERY] = index, at, query
                return False
            at += 1
        cursor[ITEM] = cursor[QUERY] = 0
    return True


@helper
def _select(store: Pointer, job: Pointer, events: Words, rows: Pointer, items: Pointer) -> int:
    """List the events that the store counts, once under each of their keys."""
    conditions, condition_step = column(events, job[CONDITION])
    keys, key_step = column(events, job[KEY])
    values, value_step = column(events, job[VALUE])
    times = column(events, job[TIME])[0]
    passed = count = 0
    for row in range(events[ROWS]):  # no branch, since which events pass is not predictable
        rows[passed] = row
        passed += conditions[row * condition_step] == 1
    for i in range(passed):
        row = rows[i]
        own, length = _keys(job, events, offset(keys, row * key_step))
        if values[row * value_step] == NULL or times[row] == NULL:
            continue
        for j in range(length):
            first = 0
            while own[first] != own[j]:
                first += 1
            if first == j and own[j] != NULL:
                item, key = offset(items, count * _ITEM_WORDS), own[j] ^ _SALT
                item[_ROW], item[_ITEM_KEY], item[_PLACE] = row, key, home(store, key)
                count += 1
    return count


@helper
def _keys(job: Pointer, frame: Words, key: Pointer) -> tuple[Pointer, int]:
    """A row's keys and their number."""
    if not job[KEY_IS_LIST]:
        return key, 1
    return offset(pointer(frame[ARENA]), key[0] >> LIST_BITS), 0 if key[0] == NULL else key[0] & LIST_LENGTH


@helper
def _fetch_ahead(store: Pointer, item: Pointer, remaining: int) -> None:
    """Ask for a later item's entry, and for the newest cell of one whose entry has arrived."""
    if remaining > 2 * _AHEAD:
        entry = entry_at(store, item[2 * _AHEAD * _ITEM_WORDS + _PLACE])
        prefetch(entry)
        prefetch(offset(entry, 7))
    if remaining > _AHEAD:
        later = offset(item, _AHEAD * _ITEM_WORDS)
        later[_PLACE] = find(store, later[_ITEM_KEY], later[_PLACE])
        entry = entry_at(store, later[_PLACE])
        in_heap = (entry[0] != 0) & (entry[0] & 1 == 0)
        end = offset(block_at(store, entry[1]), (entry[1] & LENGTH) * store[WIDTH]) if in_heap else entry
        prefetch(offset(end, -store[WIDTH]))
        prefetch(end)


@helper
def _answer(store: Pointer, job: Pointer, reads: Any, queries: Words, query: int, asked: int) -> None:
    """Find the query's key once, and read every window of it."""
    arena = pointer(queries[ARENA])
    keys, key_step = column(queries, job[QUERY_KEY])
    times, time_step = column(queries, job[QUERY_TIME])
    if query + _AHEAD < asked:
        prefetch(entry_at(store, home(store, keys[(query + _AHEAD) * key_step] ^ _SALT)))
    time = times[query * time_step]
    own, count = _keys(job, queries, offset(keys, query * key_step))
    for i in range(count):
        key = own[i] ^ _SALT  # a null key finds nothing, since none is ever folded
        cells, length, _ = cells_of(store, entry_at(store, find(store, key, home(store, key))))
        for each in range(job[FIRST_READ], job[END_READ]):
            target = offset(column(queries, reads[each, TARGET])[0], query)
            since = threshold(store, time - reads[each, WINDOW])
            if reads[each, MODE] == NEWEST:
                found = read_newest(cells, length, since, offset(arena, target[0] >> LIST_BITS))
                target[0] = target[0] & ~LIST_LENGTH | found
                continue
            if job[KEY_IS_LIST]:
                target = offset(arena, (target[0] >> LIST_BITS) + i)
            target[0] = (
                NULL if time == NULL else read(store, cells, length, since, time, reads[each, MODE] == MEAN)
            )
