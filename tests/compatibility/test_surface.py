"""What a release offered, every later one offers: things may be added, but not removed or changed."""

import json

import pytest
import typer

from adloom.streams import Client
from tests.compatibility import surface
from tests.compatibility.stored import FOLDER


def test_the_pinned_surface_is_kept(release):
    pinned = json.loads((FOLDER / release / "surface.json").read_text())
    # test_kafka.py holds the routes.
    pinned = {key: facts for key, facts in pinned.items() if not key.startswith("route > ")}
    assert {key.split(" > ")[0] for key in pinned} == {"command", "setting", "message", "python", "pytest"}
    assert surface.breaks(pinned, surface.describe()) == []


@pytest.mark.parametrize(
    ("results", "problem"),
    [
        (lambda self, from_beginning=False, timeout=None, limit=None: None, None),
        (lambda self, from_beginning=False: None, "timeout is gone"),
        (lambda self, from_beginning=False, timeout_s=None: None, "timeout is gone"),
        (lambda self, from_beginning=True, timeout=None: None, "default was False and is True"),
        (lambda self, timeout=None, from_beginning=False: None, "position was 1 and is 2"),
        (lambda self, from_beginning=False, *, timeout=None: None, "passed was"),
        (lambda self, from_beginning, timeout=None: None, "required was False and is True"),
        (lambda self, from_beginning=False, timeout=None, *, limit: None, "limit is new and required"),
        (None, "from_beginning is gone"),
    ],
)
def test_a_changed_method_is_caught(monkeypatch, results, problem):
    monkeypatch.setattr(Client, "results", lambda self, from_beginning=False, timeout=None: None)
    before = surface.describe()
    monkeypatch.setattr(Client, "results", results)
    assert_finds(problem, before, surface.describe())


def command(limit, other=None):
    app = typer.Typer(add_completion=False)
    app.command()(_with_options(limit, other or typer.Option(0, "--other")))
    return dict(surface.commands("tool", typer.main.get_command(app)))


def _with_options(first, second):
    def run(limit: int = first, other: int = second): ...

    return run


@pytest.mark.parametrize(
    ("limit", "other", "problem"),
    [
        (typer.Option(5, "--max", "-m", "--limit"), None, None),
        (typer.Option(5, "--limit", "-m"), None, "--max is gone"),
        (typer.Option(5, "--max"), None, "names was"),
        (typer.Option(6, "--max", "-m"), None, "default was 5 and is 6"),
        (typer.Option(..., "--max", "-m"), None, "required was False and is True"),
        (typer.Option(5, "--max", "-m", min=1), None, "minimum was None and is 1"),
        (typer.Option(5, "--max", "-m"), typer.Argument(), "argument 1 is new and required"),
    ],
)
def test_a_changed_flag_is_caught(limit, other, problem):
    assert_finds(problem, command(typer.Option(5, "--max", "-m")), command(limit, other))


ROLE = {"type": "string", "enum": ["a", "b"], "default": "a"}


@pytest.mark.parametrize("path", ["setting", "message > ads"])
@pytest.mark.parametrize(
    ("properties", "required", "problem"),
    [
        ({"role": ROLE | {"enum": ["a", "b", "c"]}, "more": ROLE}, [], None),
        ({"part": ROLE}, [], "role is gone"),
        ({"role": ROLE | {"default": "b"}}, [], "default was 'a' and is 'b'"),
        ({"role": ROLE | {"enum": ["a"]}}, [], "choices was"),
        ({"role": ROLE | {"type": "integer"}}, [], "types was"),
        ({"role": ROLE}, ["role"], "required was False and is True"),
        ({"role": ROLE, "more": ROLE}, ["more"], "more is new and required"),
    ],
)
def test_a_changed_setting_or_field_is_caught(path, properties, required, problem):
    before = dict(surface.fields(path, {"properties": {"role": ROLE}}))
    after = dict(surface.fields(path, {"properties": properties, "required": required}))
    assert_finds(problem, before, after)


@pytest.mark.parametrize(
    ("required", "problem"), [(["role", "more"], None), ([], "required was True and is False")]
)
def test_an_output_may_gain_a_field_but_not_leave_one_out(required, problem):
    before = {"properties": {"role": ROLE}, "required": ["role"]}
    after = {"properties": {"role": ROLE, "more": ROLE}, "required": required}
    assert_finds(problem, *(dict(surface.fields("message > results", each)) for each in (before, after)))


def assert_finds(problem, before, after):
    found = surface.breaks(before, after)
    assert any(problem in line for line in found) if problem else found == [], found
