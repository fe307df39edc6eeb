"""One run of a program over some rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from adloom.operators.features.columns import source_words
from adloom.operators.features.graph import Node
from adloom.operators.features.kernels.evaluate import evaluate
from adloom.operators.features.kernels.frames import (
    ARENA_TOP,
    FRAME_WORDS,
    gather,
    open_frame,
    put,
    select,
    spread,
)
from adloom.operators.features.kernels.words import NULL, Words
from adloom.operators.features.program import Program
from adloom.schemas.rows import ArrowRows, Rows

_ITEMS, _ITEMS_PER_ROW = 256, 16  # what an arena first has room for. Memory that is not written costs nothing


class Frame:
    """A word for each node and row. Which nodes failed is held apart, in `failed`.

    A request makes three frames, so each step here is one kernel call. NumPy's would cost more than the work.
    """

    __slots__ = ("_arena", "failed", "program", "rows", "words")

    def __init__(self, program: Program, rows: int, previous: "Frame | None" = None) -> None:
        """Its lists' items follow those of `previous`, whose lists so stay valid here."""
        self.program, self.rows = program, rows
        self.failed: dict[str, str] = {}
        self.words = np.empty(FRAME_WORDS + len(program.constants) + program.row_slots * rows, np.int64)
        items = previous.items if previous else program.constant_items
        room = len(items) + _ITEMS + _ITEMS_PER_ROW * rows
        self._arena: Words = previous._arena if previous else np.empty(room, np.int64)
        open_frame(self.words, rows, program.constants, self._arena, items)

    @property
    def items(self) -> Words:
        return self._arena[: self.words[ARENA_TOP]]

    def gather(self, slots: Words) -> Words:
        """A copy of these slots, each as a line with a word for every row."""
        lines = np.empty((len(slots), self.rows), np.int64)
        gather(self.words, slots, lines)
        return lines

    def roots(self, slots: Words) -> Words:
        """`gather` for the program's first roots, with no copy unless one of them is a constant."""
        first = len(self.program.constants)
        if not len(slots) or slots[-1] != first + len(slots) - 1:
            return self.gather(slots)
        return np.ndarray((len(slots), self.rows), np.int64, self.words, 8 * (FRAME_WORDS + first))

    def spread(self, slots: Words, source: "Frame", its_slots: Words, lists: int, counts: Words) -> None:
        """Fill these slots from the source's, `counts[i]` rows from row i. The first `lists` are lists."""
        while not spread(self.words, slots, source.words, its_slots, lists, counts):
            self._grow_arena()

    def select(self, condition: str, value: str) -> tuple[Words, Words]:
        """The rows that meet the condition and have a value, and those values."""
        slots, rows, words = self.program.slots, np.empty(self.rows, np.int64), np.empty(self.rows, np.int64)
        count = select(self.words, slots[condition], slots[value], rows, words)
        return rows[:count], words[:count]

    def load(self, rows: Rows, sources: Sequence[Node] | None = None) -> None:
        """Read the sources, and compute all that needs no state."""
        slots = self.program.slots
        for node in self.program.sources if sources is None else sources:
            try:
                column = source_words(rows, node)
            except (TypeError, pa.ArrowException) as error:
                column = None
                self.failed[node.id] = f"the column {node.params[0]!r} cannot be read: {error}"
            held, words, items = column or ("null", np.full(self.rows, NULL), None)
            is_list, to_float = items is not None, held == "int" and node.dtype.startswith("float")
            items = words if items is None else items
            while not put(self.words, slots[node.id], words, items, is_list, to_float):
                self._grow_arena()
        self.run(self.program.before_reads)

    def load_table(self, table: pa.Table) -> None:
        """`load` for a table, which is quicker."""
        sources, row = self.program.sources_in(table.schema), 0
        for batch in table.to_batches():
            while len(batch) and not sources.read(batch, self.words, row):
                self._grow_arena()
            row += len(batch)
        self.load(ArrowRows(table), sources.others)

    def run(self, instructions: Words) -> None:
        done = 0
        while done < len(instructions):
            if (done := evaluate(instructions, done, self.words)) < len(instructions):
                self._grow_arena()  # the unfinished instruction starts again

    def _grow_arena(self) -> None:
        items, self._arena = self.items, np.empty(4 * len(self._arena), np.int64)
        open_frame(self.words, self.rows, self.program.constants, self._arena, items)
