import io

import pytest

from adloom.schemas.text import decode_text, detect_encoding, open_text

TEXT = 'name = "Café, 5 €"\n'
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_data_and_settings_are_read_alike(encoding, line_end):
    data = TEXT.replace("\n", line_end).encode(encoding)
    assert open_text(io.BytesIO(data), detect_encoding(io.BytesIO(data))).read() == TEXT
    assert decode_text(data) == TEXT


@pytest.mark.parametrize(("word", "encoding"), [("Привет", "cp1251"), ("こんにちは", "shift_jis")])
def test_another_script_is_refused_in_data_and_harmless_in_a_comment(word, encoding):
    data = f"k = 1 # {word}".encode(encoding)
    with pytest.raises(UnicodeError, match="has the bytes"):
        detect_encoding(io.BytesIO(data))
    assert decode_text(data).startswith("k = 1 # ")
