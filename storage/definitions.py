"""Reading the features that a project has written. Whatever is broken fails alone."""

import __future__

import ast
import importlib
import logging
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from adloom.operators.features.compiler import compile_feature
from adloom.operators.features.definition import Feature, collect
from adloom.operators.features.graph import Graph
from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.settings import Settings
from adloom.schemas.words import DEFAULT_LANGUAGE

log = logging.getLogger(__name__)

_MODULE = "_adloom_features"


@dataclass(frozen=True)
class Definition:
    """A feature's graph, or why it has none. A fault outside any feature is named after its file."""

    name: str
    graph: Graph | None = None
    error: str | None = None


def load_features(path: Path, attributes: Attributes, language: str = DEFAULT_LANGUAGE) -> list[Definition]:
    """Compile each feature in a file, or in the files of a folder, in the order written."""
    if not path.exists():
        raise UsageError(
            f"{path} does not exist; write your features there or change `features` in adloom.toml."
        )
    folder = path if path.is_dir() else path.parent
    faults: list[Definition] = []
    by_name: dict[str, list[tuple[Feature, Definition]]] = defaultdict(list)
    # Standard output is the command's, so a stray print goes to the log's stream.
    with importable(folder), redirect_stdout(sys.stderr):
        for file in _files(path):
            with collect() as found:
                faults += _run(file, file.relative_to(folder).as_posix())
            for feature in found:
                by_name[feature.name].append((feature, _compile(feature, attributes, language)))
    return [_only(namesakes) for namesakes in by_name.values()] + faults


def project_definitions(settings: Settings) -> list[Definition]:
    """The project's definitions. A project that never names a features file need not have one."""
    if "features" not in settings.model_fields_set and not settings.features_path.exists():
        return []
    return load_features(settings.features_path, settings.attributes, settings.search.language)


def written_features(settings: Settings) -> list[Graph]:
    """The project's features that compile, with a warning for each that does not."""
    definitions = project_definitions(settings)
    for definition in definitions:
        if definition.error:
            log.warning("%s", definition.error)
    return [definition.graph for definition in definitions if definition.graph]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(path.rglob("*.py"))
    return [f for f in files if not any(part.startswith((".", "_")) for part in f.relative_to(path).parts)]


@contextmanager
def importable(folder: Path) -> Iterator[None]:
    """Let the files import their neighbours, afresh at every load so that an edit is always seen."""
    loaded, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(folder))
        neighbours = [name for name in set(sys.modules) - loaded if _is_neighbour(name, folder)]
        for name in (*neighbours, _MODULE):
            sys.modules.pop(name, None)


def _is_neighbour(name: str, folder: Path) -> bool:
    # By its top-level name, because a virtual environment may lie in the folder too.
    top = name.partition(".")[0]
    spec = getattr(sys.modules.get(top), "__spec__", None)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and Path(place).parent == folder for place in places)


def _run(file: Path, label: str) -> list[Definition]:
    """Run a file one top-level statement at a time, so that one that raises does not stop the rest."""
    try:
        tree = ast.parse(file.read_bytes(), str(file))
        compile(tree, str(file), "exec", dont_inherit=True)
    except SyntaxError as error:
        return [Definition(label, error=f"{file}:{error.lineno or 1}: {error.msg}; mend the file's syntax.")]
    except (OSError, ValueError, RecursionError) as error:
        return [Definition(label, error=f"{file} cannot be read as Python ({error}); mend or remove it.")]

    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = str(file)
    names = vars(module)
    faults = []
    for statement in tree.body:
        postponed = names.get("annotations") is __future__.annotations
        flags = __future__.annotations.compiler_flag if postponed else 0
        try:
            exec(compile(ast.Module([statement], []), str(file), "exec", flags, dont_inherit=True), names)
        except (Exception, SystemExit) as error:
            faults.append(_fault(statement, error, file, label))
            # An older value under one of its names would give later features another meaning, silently.
            for name in _assigned(statement):
                names.pop(name, None)
    return faults


def _assigned(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [node.id for node in names if isinstance(node.ctx, ast.Store)]


def _fault(statement: ast.stmt, error: BaseException, file: Path, label: str) -> Definition:
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
    ]
    line = lines[-1] if lines else statement.lineno
    problem = (
        str(error) if isinstance(error, AdloomError) else f"{type(error).__name__}: {error}; mend that line."
    )
    if isinstance(statement, ast.FunctionDef):
        return Definition(statement.name, error=f"Feature {statement.name!r} ({file}:{line}): {problem}")
    return Definition(f"{label}:{statement.lineno}", error=f"{file}:{line}: {problem}")


def _compile(feature: Feature, attributes: Attributes, language: str) -> Definition:
    try:
        return Definition(feature.name, compile_feature(feature, attributes, language))
    except AdloomError as error:
        return Definition(feature.name, error=str(error))


def _only(namesakes: list[tuple[Feature, Definition]]) -> Definition:
    """The one meaning of a name. A file that another imports gives its features twice, which is no clash."""
    first, definition = namesakes[0]
    for feature, other in namesakes[1:]:
        if _meaning(other) != _meaning(definition):
            here, there = ("{}:{}".format(*each.place) for each in (feature, first))
            problem = f"the name is also used at {there}; rename one of them."
            if here == there:
                problem = "each turn of the loop gives this name; pass a different name= in each."
            return Definition(first.name, error=f"Feature {first.name!r} ({here}): {problem}")
    return definition


def _meaning(definition: Definition) -> str | None:
    return definition.graph.id if definition.graph else definition.error
