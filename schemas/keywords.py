"""Keywords: their checks, their stored form and their meaning, written plainly."""

from collections.abc import Sequence

import msgspec

from adloom.schemas.errors import AdloomError, quoted
from adloom.schemas.messages import Keyword
from adloom.schemas.words import split_words, words_of

MAX_KEYWORD_WORDS = 32

read_keywords = msgspec.json.Decoder(list[Keyword]).decode


def check_keywords(given: Sequence[str | int | Keyword]) -> bytes | None:
    """The keywords as the log holds them: JSON, each with its match type. None for an empty list."""
    keywords = [
        Keyword(str(each.text), each.match or "broad") if isinstance(each, Keyword) else Keyword(str(each))
        for each in given
    ]
    for keyword in keywords:
        if not 1 <= (count := len(split_words(str(keyword.text)))) <= MAX_KEYWORD_WORDS:
            raise AdloomError(f"{quoted(keyword.text)} has {count} words; give it 1 to {MAX_KEYWORD_WORDS}.")
    return msgspec.json.encode(keywords) if keywords else None


def matching_keyword(stored: str | None, query: Sequence[str], language: str) -> Keyword | None:
    """The first of an ad's keywords that matches a query's words."""
    query = list(query)
    for keyword in read_keywords(stored or "[]"):
        words = words_of(str(keyword.text), language)
        runs = (query[at : at + len(words)] for at in range(len(query)))
        if {"exact": words == query, "phrase": words in runs, "broad": set(words) <= set(query)}[
            keyword.match or "broad"
        ]:
            return keyword
    return None
