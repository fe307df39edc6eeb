"""Text as words, whatever their case, accents or inflection. Stored features and models depend on this."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

DEFAULT_LANGUAGE, NO_STEMMING = "english", "none"

_ASCII_WORDS = re.compile(r"[a-z]+|[0-9]+").findall
_POSSESSIVE = re.compile(r"(?<=\w)['\u2019]s(?![^\W_])")
# These would become letters, or join two words or numbers. A tatweel only stretches a word.
_SIGNS = str.maketrans(
    dict.fromkeys("™℠№\u200b", " ") | {"\u0640": ""} | {each: f" {each}" for each in "¼½¾⅓⅔⅛⅜⅝⅞"}
)
_ELISIONS = {
    "french": r"[cdjlmnst]|qu",
    "italian": r"[cdlmst]|(?:a|da|de|ne|su)ll|un",
    "catalan": r"[dlmnst]",
}
# Accents go before stemming, so that it makes no difference whether one is typed. These endings need theirs.
_ENDINGS = {"french": {"ee": "ée", "ees": "ées"}, "portuguese": {"acao": "ação", "acoes": "ações"}}
# Accents, the vowel points of Hebrew and Arabic, and the invisible. A Cyrillic breve makes another letter.
_POINTS = r"\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0670\ufe00-\ufe0f"
_MARKS = rf"(?V1)[[{_POINTS}]&&\p{{Mn}}](?<!\p{{Cyrillic}}\u0306)|\p{{Cf}}"
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
# Scripts whose words are not set apart. A Han character is a word, and the others are read in pairs.
_UNSPACED = [
    rf"\p{{scx={name}}}" for name in ("Thai", "Lao", "Khmer", "Myanmar", "Hangul", "Katakana", "Hiragana")
]
_LETTER = r"\p{L}\p{M}"
_RUNS = "|".join(rf"[{script}&&[{_LETTER}]]+" for script in _UNSPACED)
_WORDS = rf"(?V1)(\p{{Han}}|\d+|[[{_LETTER}]--[\p{{Han}}{''.join(_UNSPACED)}]]+)|({_RUNS})"


def split_words(text: str) -> list[str]:
    """The words in order, not yet stemmed. Letters and digits part, so "20v" is "20" and "v"."""
    if text.isascii():
        return _ASCII_WORDS(_POSSESSIVE.sub("", text.lower()) if "'" in text else text.lower())
    import regex

    bare = regex.sub(_MARKS, "", unicodedata.normalize("NFKD", text.translate(_SIGNS)).casefold())
    folded = unicodedata.normalize("NFC", _POSSESSIVE.sub("", bare)).translate(_PLAIN_LETTERS)
    words = []
    for word, run in regex.findall(_WORDS, folded):
        word = "".join(str(int(digit)) for digit in word) if word.isdecimal() else word
        words += [word] if word else [run[at : at + 2] for at in range(max(len(run) - 1, 1))]
    return words


def words_of(text: str, language: str) -> list[str]:
    """The stemmed words, in order."""
    if language in _ELISIONS:
        text = re.sub(rf"(?i)\b(?:{_ELISIONS[language]})['\u2019](?=\w)", "", text)
    return list(map(_stemmer(language), split_words(text)))


def languages() -> list[str]:
    import Stemmer

    return [NO_STEMMING, *Stemmer.algorithms()]


@cache
def _stemmer(language: str) -> Callable[[str], str]:
    if language == NO_STEMMING:
        return str
    import Stemmer

    # Without a cache of its own a call keeps the interpreter lock throughout, so threads may share it.
    stem = Stemmer.Stemmer(language, 0).stemWord

    @lru_cache(1 << 16)
    def stem_of(word: str) -> str:
        for bare, accented in _ENDINGS.get(language, {}).items():
            if word.endswith(bare):
                return "".join(split_words(stem(word.removesuffix(bare) + accented)))
        return stem(word) or word

    return stem_of


class Analyzed(NamedTuple):
    """A column that is made of another's text: its distinct `words`, or all of them as one `phrase`.

    Its name says how, so a feature or a model reads the same words whatever the settings are later.
    """

    source: str
    form: Literal["words", "phrase"]
    language: str

    @property
    def name(self) -> str:
        return ":".join(self)

    @staticmethod
    def named(name: str) -> "Analyzed | None":
        return Analyzed._make(name.split(":")) if ":" in name else None

    @property
    def dtype(self) -> str:
        return "string[]" if self.form == "words" else "string"

    def of(self, text: str | None) -> list[str] | str | None:
        """None for a text with no words."""
        if not text or not (words := words_of(text, self.language)):
            return None
        return list(dict.fromkeys(words)) if self.form == "words" else " ".join(words)

    def of_column(self, texts: pa.Array) -> pa.Array:
        """From texts or lists of texts. Any other column has no words."""
        type_ = pa.list_(pa.string()) if self.form == "words" else pa.string()
        if pa.types.is_list(texts.type) and pa.types.is_string(texts.type.value_type):
            texts = pc.binary_join(texts, " ")
        if not pa.types.is_string(texts.type):
            return pa.nulls(len(texts), type_)
        return for_each_distinct(texts, self.of, type_)


def source_of(column: str) -> str:
    """The column that an analyzed one is made of. Any other is its own."""
    return column.partition(":")[0]


def for_each_distinct(texts: pa.Array, convert: Callable[[str], object], type_: pa.DataType) -> pa.Array:
    encoded = texts.dictionary_encode()
    return pa.array(list(map(convert, encoded.dictionary.to_pylist())), type_).take(encoded.indices)
