"""Compiled reading of a column of decision ids, before and after the cipher."""

import string
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.arrays import Mask, null_mask, number_array, string_array
from adloom.kernels.hashing import string_buffers
from adloom.kernels.intrinsics import load_word, store_word
from adloom.kernels.jit import compiled, inlined
from adloom.schemas.decisions.payload import (
    ABSENT,
    ARM,
    ARMS,
    BID_TYPE,
    BID_TYPES,
    DASHED_HEX,
    HEAD_BYTES,
    HEX,
    MAX_PACE_STEPS,
    MAX_POSITION,
    MAX_PPM,
    MAX_VARINT_BYTES,
    PACED_PPM,
    PRICE,
    REPEAT_WINDOW,
    TERMS,
    TERMS_BYTES,
    TEST,
    TIME_BYTES,
    UNPERSONALIZED,
    UTF8,
    UUID_BYTES,
)
from adloom.schemas.messages import MAX_MICROS
from adloom.schemas.times import MAX_TIME_MS

Places = NDArray[np.int64]

PREFIX_BYTES = len("2.key_.")
MAX_DECISION_ID_LENGTH = 16_384

_IDS = ("request_id", "user_id", "ad_id", "campaign_id", "context")
_REQUEST, _AD, _CONTEXT = map(_IDS.index, ("request_id", "ad_id", "context"))
_ARM_COUNT, _BID_TYPE_COUNT = len(ARMS), len(BID_TYPES)
_WORD = 8
_DASH = ord("-")
_HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), "<u2").astype(np.uint64)
_ALPHABET = string.ascii_uppercase + string.ascii_lowercase + string.digits + "-_"
_SEXTETS = np.array([_ALPHABET.find(chr(byte)) for byte in range(256)], np.int32)


class Opened(NamedTuple):
    """The fields of some decisions, by their names in `Decision`. They are null where none was `found`."""

    found: Mask
    fields: dict[str, pa.Array]


def split_ids(ids: pa.Array, prefixes: list[str]) -> tuple[Places, NDArray[np.uint8], Places]:
    """Which prefix each id has, or -1 if it is malformed; and the bytes of its base64url, with bounds."""
    bounds, text = string_buffers(ids)
    words = np.array([int.from_bytes(prefix.encode(), "little") for prefix in prefixes], np.uint64)
    keys, ends = np.full(len(ids), -1), np.zeros(len(ids) + 1, np.int64)
    data = np.empty(bounds[-1] - bounds[0] + 2 * _WORD, np.uint8)
    _split(bounds, text, words, keys, ends, data)
    keys[null_mask(ids)] = -1
    return keys, data, ends


def read_payloads(data: NDArray[np.uint8], starts: Places, stops: Places) -> Opened:
    """`unpack` of the bytes between each pair of bounds. It finds none if an id is not UTF-8."""
    rows = len(starts)
    found, held = np.zeros(rows, np.bool_), np.zeros((len(_IDS), rows), np.bool_)
    numbers, ends = np.zeros((8, rows), np.int64), np.zeros((len(_IDS), rows + 1), np.int64)
    texts = np.empty((len(_IDS), 2 * len(data)), np.uint8)  # `data` is as long as the ids were in base64url
    _unpack(data, starts, stops, found, numbers, held, ends, texts)

    time, price, position, bid_type, flags, steps, ppm, window = numbers
    fields = {
        "time": number_array(pa.int64(), time, found),
        "price_micros": number_array(pa.int64(), price, found),
        "position": number_array(pa.int32(), position.astype(np.int32), found),
        "bid_type": pa.array(BID_TYPES).take(number_array(pa.int64(), bid_type, found)),
        "test": pa.array(flags & 1 << TEST != 0),
        "personalize": pa.array(flags & 1 << UNPERSONALIZED == 0),
        "pace_steps": number_array(pa.int16(), steps.astype(np.int16), found),
        "paced_ppm": number_array(pa.int32(), ppm.astype(np.int32), found),
        "repeat_window_ms": number_array(pa.int64(), window, found),
    }
    for name, own, text, valid in zip(_IDS, ends, texts, held & found, strict=True):
        fields[name] = string_array(own, text[: own[-1]], pa.py_buffer(np.packbits(valid, bitorder="little")))
        fields[name] = fields[name].view(pa.binary()) if name == "context" else fields[name]
        try:
            fields[name].validate(full=True)
        except pa.ArrowInvalid:
            return read_payloads(data, starts, starts)
    return Opened(found, fields)


@compiled
def _split(bounds: Any, text: Any, prefixes: Any, keys: Any, ends: Any, data: Any) -> None:
    u, end = np.uint64, np.uint64(0)
    for row in range(len(keys)):
        start, stop = bounds[row] + PREFIX_BYTES, bounds[row + 1]
        if start < stop and (stop - start) % 4 == 0 and stop - bounds[row] <= MAX_DECISION_ID_LENGTH:
            prefix, faults = load_word(text, bounds[row]) & u((1 << 8 * PREFIX_BYTES) - 1), 0
            for at in range(u(start), u(stop), u(4)):
                group = _SEXTETS[text[at]] << 18 | _SEXTETS[text[at + u(1)]] << 12
                group |= _SEXTETS[text[at + u(2)]] << 6 | _SEXTETS[text[at + u(3)]]
                data[end], data[end + u(1)], data[end + u(2)] = group >> 16, group >> 8, group
                end, faults = end + u(3), faults | group
            for key in range(len(prefixes)):
                if faults >= 0 and prefix == prefixes[key]:
                    keys[row] = key
        ends[row + 1] = end


@compiled
def _unpack(
    data: Any, starts: Any, stops: Any, found: Any, numbers: Any, held: Any, ends: Any, texts: Any
) -> None:
    for row in range(len(starts)):
        for field in range(len(held)):
            ends[field, row + 1] = ends[field, row]
        at, stop = starts[row], stops[row]
        if stop - at < HEAD_BYTES:
            continue
        time = np.int64(load_word(data, at)) & (1 << 8 * TIME_BYTES) - 1
        word = load_word(data, at + TIME_BYTES)
        price, flags = np.int64(word >> np.uint64(PRICE)), np.int64(word)
        at, terms = at + HEAD_BYTES, np.uint64(0)
        if flags >> TERMS & 1:
            if stop - at < TERMS_BYTES:
                continue
            at, terms = at + TERMS_BYTES, load_word(data, at)
        position, at = _varint(data, at, stop)
        for field in range(len(held)):
            if field == _CONTEXT and at == stop:
                break
            number, at = _varint(data, at, stop)
            size, form = number >> 2, number & 3
            if field == _CONTEXT:
                form = UTF8 if size else ABSENT
            if at + size > stop or (form == DASHED_HEX and size != UUID_BYTES):
                at = stop + 1
                break
            if form != ABSENT:
                held[field, row] = True
                ends[field, row + 1] = _spell(data, at, size, form, texts[field], ends[field, row])
            at += size
        bid_type = flags >> BID_TYPE & 3
        whole = at <= stop and held[_REQUEST, row] and held[_AD, row]
        known = bid_type < _BID_TYPE_COUNT and flags >> ARM & 3 < _ARM_COUNT
        if whole and known and time < MAX_TIME_MS and price <= MAX_MICROS and position <= MAX_POSITION:
            found[row] = True
            numbers[0, row], numbers[1, row] = time, price
            numbers[2, row], numbers[3, row], numbers[4, row] = position, bid_type, flags
            numbers[5, row] = np.int64(terms) & MAX_PACE_STEPS
            numbers[6, row] = np.int64(terms) >> PACED_PPM & MAX_PPM
            numbers[7, row] = terms >> np.uint64(REPEAT_WINDOW)


@inlined
def _varint(data: Any, at: int, stop: int) -> tuple[int, int]:
    """The number, and the place after it. That is past `stop` if there is none."""
    if at < stop and data[np.uint64(at)] < 128:
        return int(data[np.uint64(at)]), at + 1
    number = 0
    for place in range(min(MAX_VARINT_BYTES, stop - at)):
        number |= (data[at + place] & 127) << 7 * place
        if data[at + place] < 128:
            return number, at + place + 1
    return 0, stop + 1


@inlined
def _spell(data: Any, at: int, size: int, form: int, text: Any, end: int) -> int:
    """Append an id to `text`, and return its new end."""
    if form == UTF8:
        for step in range(0, size, _WORD):
            store_word(text, end + step, load_word(data, at + step))
        return end + size
    if form == HEX:
        for step in range(0, size, 4):
            store_word(text, end + 2 * step, _hex_word(load_word(data, at + step)))
        return end + 2 * size
    for place in range(0, UUID_BYTES, 2):
        if place in (4, 6, 8, 10):
            text[end], end = _DASH, end + 1
        store_word(text, end, _hex_word(load_word(data, at + place)))
        end += 4
    return end


@inlined
def _hex_word(word: Any) -> Any:
    """The eight hexadecimal digits of a word's first four bytes."""
    digits = np.uint64(0)
    for place in range(4):
        digits |= _HEX_PAIRS[word >> np.uint64(8 * place) & np.uint64(255)] << np.uint64(16 * place)
    return digits
