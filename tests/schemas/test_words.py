import unicodedata

import pytest

from adloom.schemas.settings.search import SearchSettings
from adloom.schemas.words import split_words, words_of


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("DeWalt 20V MAX, 1.5Ah", "dewalt 20 v max 1 5 ah"),
        ("Men's T-shirt, women\u2019s_size", "men t shirt women size"),
        ("Café CRÈME Größe Łódź smørrebrød", "cafe creme grosse lodz smorrebrod"),
        ("\uff2eike™ Air\u00adMax ❤\ufe0f", "nike airmax"),
        ("İSTANBUL \u0131s\u0131", "istanbul isi"),
        ("Ёлка синий", "елка синий"),
        ("लाल जूते", "लाल जूते"),
        ("红色靴子42", "红 色 靴 子 42"),
        ("赤いスニーカー", "赤 い スニ ニー ーカ カー"),
        ("รองเท้า", "รอ อง งเ เท ท้ ้า"),
        ("남성운동화", "남성 성운 운동 동화"),
        ("\u0663\u0662 1½", "32 1 1 2"),
        (" -!? ", ""),
    ],
)
def test_words_are_the_same_however_they_are_written(text, words):
    for form in ("NFC", "NFD"):
        assert split_words(unicodedata.normalize(form, text)) == words.split()
    assert split_words(f"{text} é") == [*words.split(), "e"]  # the ASCII path and the other agree


@pytest.mark.parametrize(
    ("language", "first", "second"),
    [
        ("english", "Running Boots", "run boot"),
        ("english", "résumés", "resume"),
        ("german", "rote Häuser", "Rotes Haus"),
        ("french", "chaussures légères", "chaussure legere"),
        ("french", "l'huile dorée", "huiles doré"),
        ("portuguese", "decoração", "decoracoes"),
        ("russian", "красные ботинки", "красный ботинки"),
    ],
)
def test_inflections_share_a_stem_unless_there_is_no_stemmer(language, first, second):
    assert words_of(first, language) == words_of(second, language)
    assert words_of(first, "none") != words_of(second, "none")


@pytest.mark.parametrize(
    ("min_match", "needed"),
    [(0.5, [1, 2, 2, 3, 6]), (0.3, [1, 1, 1, 2, 4]), (0, [1] * 5), (1, [1, 2, 3, 4, 10])],
)
def test_an_ad_needs_more_than_the_share_or_all(min_match, needed):
    assert list(map(SearchSettings(min_match=min_match).words_needed, (1, 2, 3, 4, 10))) == needed


def test_an_unknown_language_is_refused_with_the_nearest():
    with pytest.raises(ValueError, match="did you mean 'german'"):
        SearchSettings(language="germn")
