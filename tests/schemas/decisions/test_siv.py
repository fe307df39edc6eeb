import random

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from adloom.schemas.decisions.siv import BLOCK, BatchSiv


def decrypted(key, sealed):
    data = np.frombuffer(b"".join(sealed) + bytes(BLOCK), np.uint8).copy()
    bounds = np.cumsum([0, *map(len, sealed)])
    genuine = BatchSiv(key).decrypt(data, bounds[:-1], bounds[1:])
    rows = zip(genuine, bounds, bounds[1:], strict=False)
    return [data[start + BLOCK : stop].tobytes() if found else None for found, start, stop in rows]


@pytest.mark.parametrize("seed", range(8))
def test_a_batch_decrypts_what_the_library_encrypts(seed):
    draw = random.Random(seed)
    key, texts = draw.randbytes(32), [draw.randbytes(size) for size in (*range(1, 200), 5_000, 12_288)]
    draw.shuffle(texts)
    sealed = [AESSIV(key).encrypt(text, None) for text in texts]
    assert decrypted(key, sealed) == [text if len(text) >= BLOCK else None for text in texts]
    assert set(decrypted(draw.randbytes(32), sealed)) == {None}


@pytest.mark.parametrize("size", [16, 31, 32, 33, 40, 70])
def test_no_changed_message_is_genuine(size):
    key, text = bytes(range(32)), bytes(size)
    sealed = AESSIV(key).encrypt(text, None)
    number = int.from_bytes(sealed)
    changed = [(number ^ 1 << bit).to_bytes(len(sealed)) for bit in range(8 * len(sealed))]
    changed += [*(sealed[:cut] for cut in range(len(sealed))), sealed + b"\0", sealed + b"\x80"]
    assert decrypted(key, [sealed, *changed, sealed]) == [text, *[None] * len(changed), text]
