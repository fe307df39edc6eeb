"""Bytes as text: the one place that finds a file's encoding.

Libraries that detect encodings take one code page for another. This guesses only Windows-1252.
"""

import codecs
import io
import re
from typing import IO

CONTROLS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"  # all but the tab and the line feed
_CHUNK = 1 << 20
_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal shows them and obeys none."""
    return re.sub(CONTROLS, lambda match: f"\\x{ord(match[0]):02x}", text)


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark, or the zeros of UTF-16, give away."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    for zeros, encoding in ((head[1:64:2], "utf-16-le"), (head[:64:2], "utf-16-be")):
        if len(zeros) > 1 and zeros.count(0) > len(zeros) / 2:
            return encoding
    return None


def detect_encoding(stream: IO[bytes]) -> str:
    """UTF-8 unless the first bytes beyond ASCII say otherwise. Raises UnicodeError where it is not plain."""
    if marked := marked_encoding(chunk := stream.read(_CHUNK)):
        return marked
    while chunk and chunk.isascii():
        chunk = stream.read(_CHUNK)
    chunk += stream.read(_CHUNK)
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(chunk)
    invalid = len(re.findall("[\udc80-\udcff]", text))
    if invalid <= len(re.findall("[\x80-\ud7ff\ue000-\U0010ffff]", text)):
        return "utf-8"
    # Western text has its accents among plain letters; other scripts fill whole words with high bytes.
    if word := re.search(rb"[\x80-\xff]{4}|(?:[\x81-\x9f][\x40-\xfc]){3}", chunk):
        raise UnicodeError(f"it has the bytes {word[0].hex(' ')}")
    return "cp1252"


def open_text(stream: IO[bytes], encoding: str | None, errors: str = "strict") -> io.TextIOWrapper:
    """Text whose lines end in \\n. In UTF-8, the default, a bad byte always becomes a lone surrogate."""
    if encoding in (None, "utf-8", "utf-8-sig"):
        return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    return io.TextIOWrapper(stream, encoding, errors)


def decode_text(data: bytes) -> str:
    """The text of a file that a person typed. It is never refused, as odd bytes may be only in comments."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), marked_encoding(data) or "utf-8").read()
    except UnicodeError:
        return io.TextIOWrapper(io.BytesIO(data), marked_encoding(data) or "cp1252", "replace").read()
