"""The tables that drive the kernels: a job for each store, and a read for each window of it."""

from adloom.kernels.intrinsics import pointer_to
from adloom.kernels.jit import inlined
from adloom.operators.features.kernels.frames import ARENA
from adloom.operators.features.kernels.words import LIST_BITS, LIST_LENGTH, NULL, Pointer, Words, words_at

# A job is one store's number, its slots in the events' and the queries' frames, and its range of reads.
STORE, KEY_IS_LIST, CONDITION, KEY, VALUE, TIME, STAMP, QUERY_KEY, QUERY_TIME, FIRST_READ, END_READ = range(
    11
)

# A read is the slot that it fills, how long ago its window starts and ends, and a quantile's q or a list's n.
TARGET, WINDOW, OFFSET, MODE, ARGUMENT, READ_WORDS = range(6)
PLAIN, MEAN, LIST, AGE = range(4)  # AGE is the time since a `max` of timestamps


@inlined
def job_at(jobs: Words, index: int) -> Pointer:
    return pointer_to(jobs, index * jobs.shape[1])


@inlined
def keys_of(job: Pointer, frame: Words, key: Pointer) -> tuple[Pointer, int]:
    """A row's keys and their number."""
    if not job[KEY_IS_LIST]:
        return key, 1
    length = 0 if key[0] == NULL else key[0] & LIST_LENGTH
    return pointer_to(words_at(frame[ARENA]), key[0] >> LIST_BITS), length
