import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["schemas", "models", "operators", "streams", "offline", "cli"]
OUTSIDE_WORLD = {
    "confluent_kafka",
    "faust",
    "aiokafka",
    "pathlib",
    "socket",
    "time",
    "pyarrow.fs",
    "pyarrow.parquet",
}


def imports_of(layer):
    for file in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import, which this check cannot follow"
                yield file, node.module
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_before_it(layer):
    later = [f"adloom.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    found = list(imports_of(layer))
    assert found
    assert [(file, name) for file, name in found if ".".join(name.split(".")[:2]) in later] == []


def test_operators_touch_no_kafka_files_or_clock():
    assert [(file, name) for file, name in imports_of("operators") if name in OUTSIDE_WORLD] == []
