"""A decision, and the bytes that an id of version 2 encrypts. Numbers are little-endian.

| Bytes  | Hold                                                                                   |
| ------ | -------------------------------------------------------------------------------------- |
| 6      | The time                                                                               |
| 8      | The price above 14 bits of flags. Its width is fixed, so an id's length hides the price |
| 8      | Under the flag TERMS: the repeat window, `paced_ppm` and `pace_steps`, from the top     |
| varint | The position                                                                           |
| 4 ids  | Request, user, ad and campaign: each a varint of `size << 2 | form`, then `size` bytes |
| 1 more | The request's context in the same form, where it has any. Padding reads as none         |

Readers skip unknown flags and any bytes after these, so a later release can add either.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import Annotated, Literal, get_args
from uuid import UUID

import msgspec

from adloom.schemas.messages import MAX_MICROS, Micros
from adloom.schemas.times import MAX_TIME_MS

BidType = Literal["cpc", "cpm"]
Arm = Literal[None, "control", "treatment"]
BID_TYPES: tuple[BidType, ...] = get_args(BidType)
ARMS: tuple[Arm, ...] = get_args(Arm)

TIME_BYTES, HEAD_BYTES = 6, 14
MAX_POSITION = 2**31 - 1
MAX_VARINT_BYTES = 5
# The first bit of each flag. The bid type and the arm take two.
BID_TYPE, ARM, TEST, UNPERSONALIZED, TERMS, PRICE = 0, 2, 4, 5, 6, 14
TERMS_BYTES, PACED_PPM, REPEAT_WINDOW = 8, 10, 30  # with the first bits of those
MAX_PACE_STEPS, MAX_PPM = (1 << PACED_PPM) - 1, (1 << REPEAT_WINDOW - PACED_PPM) - 1
# The forms of an id. One in lower-case hexadecimal is stored as the bytes that it spells.
ABSENT, UTF8, HEX, DASHED_HEX = range(4)
UUID_BYTES = 16

_LEAST_HEX = 16
_is_hex = re.compile("[0-9a-f]*").fullmatch
_is_uuid = re.compile("[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}").fullmatch
_SMALL_VARINTS = [bytes([number]) for number in range(128)]
_pack_head = struct.Struct("<IHQ").pack
_FLAGS = {
    (bid_type, arm, bool(test), not plain): bid << BID_TYPE
    | at << ARM
    | test << TEST
    | plain << UNPERSONALIZED
    for bid, bid_type in enumerate(BID_TYPES)
    for at, arm in enumerate(ARMS)
    for test in range(2)
    for plain in range(2)
}


class Decision(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One ad in one result, and what it will cost."""

    time: Annotated[int, msgspec.Meta(ge=0, lt=MAX_TIME_MS)]
    request_id: str
    user_id: str | None
    ad_id: str
    campaign_id: str | None
    position: Annotated[int, msgspec.Meta(ge=0, le=MAX_POSITION)]
    bid_type: BidType
    price_micros: Micros
    arm: Arm = None
    test: bool = False
    personalize: bool = True
    context: bytes = b""  # see `ContextCodec`
    # A paced campaign's: how far its bid was lowered, and how often it pays in a million impressions.
    pace_steps: int = 0
    paced_ppm: int = 0
    repeat_window_ms: int = 0


def pack(decisions: Iterable[Decision]) -> Iterator[bytes]:
    """Each decision's payload."""
    request = user = None
    shared = b""
    for each in decisions:
        if each.request_id != request or each.user_id != user:
            request, user = each.request_id, each.user_id
            shared = _pack_id(request) + _pack_id(user)
        word = each.price_micros << PRICE | _FLAGS[each.bid_type, each.arm, each.test, each.personalize]
        terms = each.repeat_window_ms << REPEAT_WINDOW | each.paced_ppm << PACED_PPM | each.pace_steps
        head = _pack_head(each.time & 0xFFFFFFFF, each.time >> 32, word | bool(terms) << TERMS)
        if terms:
            head += terms.to_bytes(TERMS_BYTES, "little")
        ad, campaign = _pack_id(each.ad_id), _pack_id(each.campaign_id)
        size = _pack_varint(len(each.context) << 2 | UTF8) if each.context else b""
        yield b"".join((head, _pack_varint(each.position), shared, ad, campaign, size, each.context))


def unpack(payload: bytes) -> Decision | None:
    """The decision in a payload, or None if it is malformed."""
    time = int.from_bytes(payload[:TIME_BYTES], "little")
    word = int.from_bytes(payload[TIME_BYTES:HEAD_BYTES], "little")
    rest = iter(payload[HEAD_BYTES:])
    try:
        terms = int.from_bytes([next(rest) for _ in range(TERMS_BYTES * (word >> TERMS & 1))], "little")
        position = _next_varint(rest)
        request, user, ad, campaign = [_next_id(rest) for _ in range(4)]
        context = _next_field(rest)[1] if length_hint(rest) else b""
        bid_type, arm, price = BID_TYPES[word >> BID_TYPE & 3], ARMS[word >> ARM & 3], word >> PRICE
    except (IndexError, StopIteration, ValueError):
        return None
    if request is None or ad is None or time >= MAX_TIME_MS or position > MAX_POSITION or price > MAX_MICROS:
        return None
    test, personalize = bool(word >> TEST & 1), not word >> UNPERSONALIZED & 1
    sale = terms & MAX_PACE_STEPS, terms >> PACED_PPM & MAX_PPM, terms >> REPEAT_WINDOW
    return Decision(
        time, request, user, ad, campaign, position, bid_type, price, arm, test, personalize, context, *sale
    )


def _pack_varint(number: int) -> bytes:
    return _SMALL_VARINTS[number] if number < 128 else bytes([number & 127 | 128]) + _pack_varint(number >> 7)


def _pack_id(text: str | None) -> bytes:
    if text is None:
        return _SMALL_VARINTS[ABSENT]
    if len(data := text.encode()) < _LEAST_HEX:
        return _SMALL_VARINTS[len(data) << 2 | UTF8] + data
    form = UTF8
    if len(data) % 2 == 0 and _is_hex(text):
        form, data = HEX, bytes.fromhex(text)
    elif _is_uuid(text):
        form, data = DASHED_HEX, bytes.fromhex(text.replace("-", ""))
    return _pack_varint(len(data) << 2 | form) + data


def _next_varint(data: Iterator[int]) -> int:
    number = 0
    for place in range(MAX_VARINT_BYTES):
        number |= ((byte := next(data)) & 127) << 7 * place
        if byte < 128:
            return number
    raise ValueError("the number is too long")


def _next_field(data: Iterator[int]) -> tuple[int, bytes]:
    size, form = divmod(_next_varint(data), 4)
    return form, bytes([next(data) for _ in range(size)])


def _next_id(data: Iterator[int]) -> str | None:
    form, held = _next_field(data)
    if form == DASHED_HEX:
        return str(UUID(bytes=held))
    return None if form == ABSENT else held.hex() if form == HEX else held.decode()
