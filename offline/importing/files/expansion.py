"""A mapping's [expand], applied to a batch of cells."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.importing.files.rows import CellBatch, problem_array, text_array
from adloom.schemas.mapping.cells import as_cell
from adloom.schemas.mapping.lists import expanded
from adloom.schemas.settings.mapping import Expand


def expand_batch(batch: CellBatch, lists: list[pa.Array], expand: Expand) -> CellBatch:
    """A row for each item. After the batch's cells come the items' numbers, then the items of each list."""
    parents: list[int] = []
    items: list[tuple[object, ...]] = []
    problems: dict[int, str] = {}
    for index, cells in enumerate(zip(*(each.to_pylist() for each in lists), strict=True)):
        try:
            items += expanded(list(cells), expand)
        except ValueError as error:
            problems[len(items)] = f"{error}."
            items.append((None,) * (1 + len(lists)))
        parents += [index] * (len(items) - len(parents))
    added = [
        text_array([None if item is None else as_cell(item) for item in column], problems)
        for column in zip(*items, strict=True)
    ]
    taken = pa.array(parents)
    return replace(
        batch,
        lines=batch.lines.take(taken),
        cells=[*(cells.take(taken) for cells in batch.cells), *added],
        problems=pc.coalesce(batch.problems.take(taken), problem_array(problems, len(parents))),
        text=lambda index: batch.text(parents[index]),
    )
