"""`[retrieval]`: the index and its scan."""

from typing import Literal

from pydantic import Field

from adloom.schemas.settings.section import Section


class RetrievalSettings(Section):
    """`[retrieval]`"""

    k: int = Field(default=200, ge=1, le=2000)  # ads passed on to the ranker
    bid_weight: float = Field(default=1.0, ge=0, le=1000)  # the w of w * log(eCPM) in the retrieval score

    # These change how fast a result comes, never the result.
    kernel: Literal["auto", "avx512-vnni", "avx512", "avx2", "portable"] = "auto"
    threads: int | None = Field(default=None, ge=1, le=256)  # by default the cores available, up to 8
