"""AES-SIV decryption (RFC 5297, with no associated data) of many short messages at once.

The library's `AESSIV.decrypt` spends most of each call on setting up. Here its AES is called once for all
the counters, and once for each round of all the CMACs. The tests hold this to `AESSIV`.
"""

from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.cmac import CMAC
from numpy.typing import NDArray

from adloom.kernels.arrays import Mask
from adloom.kernels.intrinsics import load_word, store_word
from adloom.kernels.jit import compiled, inlined

BLOCK = 16
_WORD = 8
# Little-endian masks. The counter starts as the tag, without the top bits of its last two 32-bit words.
_COUNTER_BITS = np.uint64(0xFFFFFF7F_FFFFFF7F)
_ZERO_MAC, _WHOLE_KEY, _PADDED_KEY = range(3)


class BatchSiv:
    """A decrypter under one 32-byte key."""

    def __init__(self, key: bytes) -> None:
        mac_key, stream_key = algorithms.AES(key[:BLOCK]), algorithms.AES(key[BLOCK:])
        self._mac, self._stream = Cipher(mac_key, modes.ECB()), Cipher(stream_key, modes.ECB())
        zero_mac = CMAC(mac_key)
        zero_mac.update(bytes(BLOCK))
        whole_key = _doubled(self._mac.encryptor().update(bytes(BLOCK)))
        constants = zero_mac.finalize() + whole_key + _doubled(whole_key)
        self._constants = np.frombuffer(constants, np.uint64).reshape(3, 2)

    def decrypt(self, data: NDArray[np.uint8], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> Mask:
        """Decrypt in place the bytes after each message's tag, and say which messages are genuine.

        One with less than a block after its tag counts as not genuine. `data` has a spare block at its end.
        """
        genuine, rows = np.zeros(len(starts), np.bool_), np.flatnonzero(stops - starts >= 2 * BLOCK)
        count = int(((stops[rows] - starts[rows] - 1) // BLOCK).sum())
        blocks, encrypted = np.empty((2, count + 1, 2), np.uint64)  # the library wants a spare one

        _write_counters(data, starts, stops, rows, blocks)
        self._stream.encryptor().update_into(_bytes(blocks[:count]), _bytes(encrypted))
        _apply_stream(data, starts, stops, rows, encrypted, self._constants)

        mac, left, done = self._mac.encryptor(), len(rows), 0
        encrypted[:left] = 0
        while left := _chain(
            data, starts, stops, rows[:left], done, encrypted, blocks, self._constants, genuine
        ):
            mac.update_into(_bytes(blocks[:left]), _bytes(encrypted))
            done += BLOCK
        return genuine


def _bytes(blocks: NDArray[np.uint64]) -> Any:
    return blocks.reshape(-1).view(np.uint8)


def _doubled(block: bytes) -> bytes:
    number = int.from_bytes(block, "big")
    return (number << 1 ^ (number >> 127) * (1 << 128 | 0x87)).to_bytes(BLOCK, "big")


@inlined
def _first_bytes(word: Any, count: int) -> Any:
    return word if count >= _WORD else word & (np.uint64(1) << np.uint64(8 * max(count, 0))) - np.uint64(1)


@inlined
def _swapped(number: Any) -> Any:
    """A 32-bit number in the other byte order."""
    return (number & 0xFF) << 24 | (number & 0xFF00) << 8 | number >> 8 & 0xFF00 | number >> 24 & 0xFF


@inlined
def _toggle_end(data: Any, stop: int, constants: Any) -> None:
    """S2V's xorend, which a second call undoes."""
    for half in range(2):
        at = stop - BLOCK + half * _WORD
        store_word(data, at, load_word(data, at) ^ constants[_ZERO_MAC, half])


@compiled
def _write_counters(data: Any, starts: Any, stops: Any, rows: Any, blocks: Any) -> None:
    block = 0
    for row in rows:
        high, low = (
            load_word(data, starts[row]),
            np.int64(load_word(data, starts[row] + _WORD) & _COUNTER_BITS),
        )
        counter = _swapped(low >> 32)
        for step in range((stops[row] - starts[row] - 1) // BLOCK):
            blocks[block, 0], blocks[block, 1] = high, low & 0xFFFFFFFF | _swapped(counter + step) << 32
            block += 1


@compiled
def _apply_stream(data: Any, starts: Any, stops: Any, rows: Any, stream: Any, constants: Any) -> None:
    block = 0
    for row in rows:
        for first in range(starts[row] + BLOCK, stops[row], BLOCK):
            for half in range(2):
                at = first + half * _WORD
                store_word(data, at, load_word(data, at) ^ _first_bytes(stream[block, half], stops[row] - at))
            block += 1
        _toggle_end(data, stops[row], constants)


@compiled
def _chain(
    data: Any,
    starts: Any,
    stops: Any,
    rows: Any,
    done: int,
    macs: Any,
    blocks: Any,
    constants: Any,
    genuine: Any,
) -> int:
    """One round of CMAC, after `done` bytes of each row. Returns how many go on, which move to the front."""
    left = 0
    for place in range(len(rows)):
        row = rows[place]
        start, first = starts[row], starts[row] + BLOCK + done
        size = stops[row] - first
        if size <= 0:
            # No branch sees a part of the tag.
            low, high = (
                macs[place, 0] ^ load_word(data, start),
                macs[place, 1] ^ load_word(data, start + _WORD),
            )
            genuine[row] = low | high == 0
            _toggle_end(data, stops[row], constants)
            continue
        for half in range(2):
            held = size - half * _WORD
            word = _first_bytes(load_word(data, first + half * _WORD), held)
            if 0 <= held < _WORD:
                word |= np.uint64(0x80) << np.uint64(8 * held)
            if size <= BLOCK:
                word ^= constants[_WHOLE_KEY if size == BLOCK else _PADDED_KEY, half]
            blocks[left, half] = macs[place, half] ^ word
        rows[left], left = row, left + 1
    return left
