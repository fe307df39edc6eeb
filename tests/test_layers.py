"""The layout: what may import what, and that one name means one thing."""

import ast
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from itertools import pairwise
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Each package's subpackages, of which each imports only from those before it.
LAYERS = {
    "": "kernels schemas models operators storage streams offline cli",
    "schemas": "settings mapping codecs decisions erasure",
    "schemas.codecs": "plain",
    "models": "inputs nn training runtime",
    "models.runtime": "compiled gpu",
    "operators": "tables features index market",
    "operators.features": "kernels",
    "operators.index": "gpu",
    "storage": "archive",
    "streams": "kafka local intake worker playback testing",
    "offline": "importing features analysis training erasure simulator",
    "offline.importing": "files",
    "offline.training": "following",
    "offline.analysis": "sql report",
}
FILES = [file for package in LAYERS[""].split() for file in sorted((ROOT / package).rglob("*.py"))]
MODULES = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in FILES}
PACKAGES = ["", *(name.removesuffix(".__init__") for name in MODULES if name.endswith(".__init__"))]
KAFKA = {"confluent_kafka", "faust", "aiokafka"}
FILES_AND_CLOCK = {"pathlib", "socket", "time", "pyarrow.fs", "pyarrow.parquet"}


@cache
def syntax(module):
    return ast.parse(MODULES[module].read_text())


def imports_of(module):
    for node in ast.walk(syntax(module)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import, which this check cannot follow"
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def child(package, name):
    """The module or subpackage of `package` that holds `name`, if any."""
    prefix = f"{package}." if package else ""
    return name.removeprefix(prefix).partition(".")[0] if name.startswith(prefix) else None


def imports_within(package):
    """For each module or subpackage of a package, the others that it imports."""
    found = defaultdict(set)
    for module in MODULES:
        if (importer := child(package, module)) not in (None, "__init__"):
            ours = (name.removeprefix("adloom.") for name in imports_of(module) if name.startswith("adloom."))
            found[importer] |= {child(package, name) for name in ours} - {None, importer}
    return found


@pytest.mark.parametrize("package", PACKAGES)
def test_a_subpackage_imports_only_from_those_before_it(package):
    order, imported = LAYERS.get(package, "").split(), imports_within(package)
    assert set(order) == {child(package, name) for name in PACKAGES if name} - {None}
    # With the order as further edges, a cycle is also any import of a later layer by way of a loose module.
    for earlier, later in pairwise(order):
        imported[later].add(earlier)
    TopologicalSorter(imported).prepare()


@pytest.mark.parametrize(
    ("package", "banned"),
    [
        ("kernels", KAFKA),
        ("models", KAFKA),
        ("operators", KAFKA | FILES_AND_CLOCK),
        ("storage", KAFKA),
    ],
)
def test_the_lower_layers_keep_away_from_the_outside_world(package, banned):
    found = [(module, name) for module in MODULES if child(package, module) for name in imports_of(module)]
    assert found
    assert [(module, name) for module, name in found if name in banned] == []


def test_streams_has_few_loose_modules():
    assert 0 < len(list((ROOT / "streams").glob("*.py"))) <= 10


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module in MODULES:
        for node in syntax(module).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_the_tests_mirror_the_source():
    folders = {test.parent.relative_to(ROOT / "tests") for test in (ROOT / "tests").rglob("test_*.py")}
    assert {str(folder) for folder in folders if not (ROOT / folder).is_dir()} <= {"compatibility"}
