"""`[search]`: how a query's words meet an ad's."""

from pydantic import Field, field_validator

from adloom.schemas.errors import quoted, suggestion
from adloom.schemas.settings.section import Section
from adloom.schemas.words import DEFAULT_LANGUAGE, languages


class SearchSettings(Section):
    """`[search]`"""

    language: str = DEFAULT_LANGUAGE  # the stemmer's
    min_match: float = Field(default=0.5, ge=0, le=1)  # an ad must hold more than this share of the words

    @field_validator("language")
    @classmethod
    def _has_a_stemmer(cls, name: str) -> str:
        if name.lower() not in languages():
            cure = suggestion(name[:40], languages()) or f"; use one of {', '.join(languages())}"
            raise ValueError(f"{quoted(name)} has no stemmer{cure}")
        return name.lower()

    def words_needed(self, words: int) -> int:
        """How many of a query's distinct words an ad's text must hold."""
        return next((held for held in range(1, words) if held / words > self.min_match), words)
