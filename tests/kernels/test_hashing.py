import pyarrow as pa
import pytest

from adloom.kernels.hashing import hash_string, hash_strings

# From the reference implementation of XXH64, at lengths that take each of its branches.
KNOWN = [
    ("", 0, 17241709254077376921),
    ("a", 0, 15154266338359012955),
    ("ad-17", 0, 6060138340953335523),
    ("zażółć", 7, 10730338081410660800),
    ("user-0123456", 0, 3753752922001136668),
    ("xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx", 0, 16347827090234290411),
    (
        "0123456789012345678901234567890123456789012345678901234567890123456789abcdefg",
        9223372036854775809,
        14163639228097838160,
    ),
]


@pytest.mark.parametrize(("text", "seed", "expected"), KNOWN)
def test_hashes_are_xxh64(text, seed, expected):
    assert hash_string(text, seed) == expected


def test_every_arrow_layout_gives_the_same_hashes():
    texts = ["a", None, "", "bcd"]
    expected = [0 if text is None else hash_string(text) for text in texts]
    for column in (
        pa.array(texts),
        pa.array(["skipped", *texts])[1:],
        pa.array(texts, pa.large_string()),
        pa.array(texts).dictionary_encode(),
        pa.chunked_array([texts[:1], texts[1:]], pa.string()),
    ):
        assert hash_strings(column).tolist() == expected
    assert len(hash_strings(pa.chunked_array([], pa.string()))) == 0


def plain_short_xxh64(data):
    """The specification, for fewer than 32 bytes and seed 0."""
    p1, p2, p3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9
    p4, p5, mask = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5, 2**64 - 1

    def rotated(word, bits):
        return (word << bits | (word & mask) >> 64 - bits) & mask

    h = p5 + len(data)
    while data:
        size = 8 if len(data) >= 8 else 4 if len(data) >= 4 else 1
        word, data = int.from_bytes(data[:size], "little"), data[size:]
        if size == 8:
            h = rotated(h ^ rotated(word * p2, 31) * p1, 27) * p1 + p4
        else:
            h = rotated(h ^ word * p1, 23) * p2 + p3 if size == 4 else rotated(h ^ word * p5, 11) * p1
    for bits, factor in ((33, p2), (29, p3), (32, 1)):
        h = (h ^ (h & mask) >> bits) * factor & mask
    return h


def test_a_long_column_of_every_short_length_follows_the_specification():
    texts = [(f"{number}ü" * 20)[: number % 21] for number in range(700)]
    assert hash_strings(pa.array(texts)).tolist() == [plain_short_xxh64(text.encode()) for text in texts]
