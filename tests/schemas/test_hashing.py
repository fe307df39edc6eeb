import pyarrow as pa
import pytest

from adloom.schemas.hashing import hash_string, hash_strings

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
