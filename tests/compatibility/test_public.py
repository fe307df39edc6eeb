"""The public names. Programs rely on these, so one may be added but never removed."""

from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PUBLIC = {
    "schemas": "AdloomError load_settings",
    "operators.features": (
        "ad candidate context cross event events feature hour log1p overlap query user weekday when"
    ),
    "streams": "Client Replay replay",
    "offline": "connect",
    "offline.training": "evaluate follow release_model rollback_model train",
    "offline.experiments": (
        "list_experiments promote_experiment release_shadow release_share report_experiment "
        "start_experiment stop_experiment"
    ),
    "offline.simulator": "Simulator json_lines make_project messages",
}


@pytest.mark.parametrize("package", PUBLIC)
def test_a_package_exports_its_public_names_and_the_reference_lists_it(package):
    module = import_module(f"adloom.{package}")
    assert sorted(module.__all__) == PUBLIC[package].split()
    assert all(hasattr(module, name) for name in module.__all__)
    assert f"| `adloom.{package}` |" in (ROOT / "docs/reference.md").read_text()
