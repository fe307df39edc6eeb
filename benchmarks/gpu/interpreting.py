"""What makes checks on few ads, and in Triton's interpreter, thorough and quick."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from adloom.operators.index.gpu import rounds
from adloom.operators.index.layout import TILE

_LARGE = {"_RULES": 256, "_ADMITTED": TILE, "_SCREENED_BYTES": 2**18, "_GATED": 512, "_ORDERED": 128}


@contextmanager
def short_rounds(room: int = rounds.ROOM) -> Iterator[None]:
    """Several rounds on one tile. The interpreter's time goes by the programs, so there they are large."""
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(rounds, FIRST_ROUND=4, GROWTH=4, ROOM=room))
        if os.environ.get("TRITON_INTERPRET") == "1":
            stack.enter_context(patch.multiple(rounds, **_LARGE, _GATES=2, _SELECTED=512))
        yield


def hurry_the_interpreter() -> None:
    """It spends half of its time on checks of overflow that it never reports, and on setting up each call."""
    from triton.runtime import interpreter

    def call(function: Any, *arguments: Any, **keywords: Any) -> Any:
        if function.fn.__module__ not in seen:
            seen.add(function.fn.__module__)
            return first_call(function, *arguments, **keywords)
        return function.rewrite()(*arguments, **keywords)

    builder, first_call, seen = (
        interpreter.interpreter_builder,
        interpreter.InterpretedFunction.__call__,
        set(),
    )
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter.InterpretedFunction.__call__ = call
