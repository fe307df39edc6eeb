"""The GPU path: its results, its speed and its kernels. It runs from a checkout that is not installed."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]

if find_spec("adloom") is None:
    sys.modules["adloom"] = module_from_spec(ModuleSpec("adloom", None, is_package=True))
    sys.modules["adloom"].__path__.append(str(ROOT))
