"""The reading of whole Arrow tables into a frame, against reading their columns one by one."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pytest

from adloom.operators.features.frame import Frame
from adloom.operators.features.graph import make_node
from adloom.operators.features.kernels.words import LIST_BITS, LIST_LENGTH, NULL
from adloom.operators.features.program import Program
from adloom.schemas.rows import ArrowRows

TEXTS = [None, "", "é", "seven77", "eight888", "x" * 45]
FLOATS = [None, -0.0, 0.5, float("nan"), float("inf")]
COLUMNS = [
    (pa.bool_(), [None, True, False]),
    *((kind, [None, 0, -7, 100]) for kind in (pa.int8(), pa.int32(), pa.int64())),
    *((kind, FLOATS) for kind in (pa.float32(), pa.float64())),
    *((kind, TEXTS) for kind in (pa.string(), pa.large_string())),
    (pa.string(), [""]),
    (pa.list_(pa.string()), [None, [], TEXTS, TEXTS[2:] * 9]),
    (pa.list_(pa.string()), [None, []]),
    (pa.list_(pa.float32()), [None, FLOATS]),
]


def values(frame, node):
    words = frame.gather(np.array([frame.program.slots[node.id]]))[0].tolist()
    if "[" not in node.dtype:
        return words
    items = frame.items
    return [
        None if word == NULL else items[word >> LIST_BITS :][: word & LIST_LENGTH].tolist() for word in words
    ]


@pytest.mark.parametrize("seed", range(5))
def test_any_slices_and_chunks_of_any_types_give_the_same_words_and_failures(seed):
    rng = random.Random(seed)
    whole = pa.table(
        {str(i): pa.array(rng.choices(held, k=700), kind) for i, (kind, held) in enumerate(COLUMNS)}
    )
    table = pa.concat_tables(whole.slice(rng.randrange(99), rng.choice([0, 1, 30, 600])) for _ in range(4))
    dtypes = "bool", "int", "float", "string", "string[]"
    nodes = [
        make_node("input", dtype, (name,)) for name in [*whole.column_names, "absent"] for dtype in dtypes
    ]
    program = Program([node.id for node in nodes], {node.id: node for node in nodes})
    quick, plain = Frame(program, len(table)), Frame(program, len(table))
    quick.load_table(table)
    plain.load(ArrowRows(table))
    assert quick.failed == plain.failed
    for node in nodes:
        assert values(quick, node) == values(plain, node), node


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_roots_are_the_same_as_a_copy_wherever_a_constant_stands_among_them(order):
    nodes = [*(make_node("input", "int", (name,)) for name in "ab"), make_node("constant", "int", (7,))]
    for count in range(4):
        chosen = order[:count]
        program = Program([nodes[i].id for i in chosen], {node.id: node for node in nodes})
        frame = Frame(program, 2)
        frame.load(ArrowRows(pa.table({"a": [1, 2], "b": [3, 4]})))
        lines = frame.roots(np.array([program.slots[nodes[i].id] for i in chosen], np.int64))
        assert lines.tolist() == [[[1, 2], [3, 4], [7, 7]][i] for i in chosen]
