"""The public surface as a flat table, and the rules for how it may change.

A key is a path such as "command > adloom sql > --format", and its value holds the facts that callers rely on.
"""

import inspect
import json
import tempfile
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, get_args, get_origin

import typer.main

from adloom.operators.features import events, feature, user
from adloom.schemas import load_settings
from tests.compatibility.product import app
from tests.compatibility.test_public import PUBLIC, ROOT

# Only a running process can say whether it has these; test_kafka.py asks.
ROUTES = {
    "intake": ["GET /healthz", "GET /readyz", "GET /metrics"],
    "worker": ["GET /healthz", "GET /readyz", "GET /metrics", "GET /state", "POST /rank"],
}
# Readers rely on these, so here a new field may be required, and a required one must stay so.
OUTPUTS = ("message > results", "message > retrievals", "message > dead-letters")
MAY_GROW = ("names", "choices", "types", "passed")
# A newly trained model gets the better defaults. A stored one has its own settings with it.
TUNED = ("setting > training > retriever > ", "setting > training > ranker > ")
LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")
PASSED = {
    "POSITIONAL_ONLY": ["by position"],
    "POSITIONAL_OR_KEYWORD": ["by position", "by name"],
    "KEYWORD_ONLY": ["by name"],
}


def describe():
    """Today's surface, less the routes."""
    found = {
        **dict(commands("adloom", typer.main.get_command(app))),
        **dict(fields("setting", settings_schema())),
        **{key: facts for name, schema in message_schemas() for key, facts in fields(name, schema)},
        **dict(python()),
        **dict(pytest_plugin()),
    }
    return json.loads(json.dumps(found, default=str))


def routes(*servers):
    """Those of ROUTES that these servers answer."""
    return {
        f"route > {server.role} > {route}": {"status": server.call(*route.split())[0]}
        for server in servers
        for route in ROUTES[server.role]
    }


def write(surface, file):
    """JSON with one entry a line, so that it can be read and compared."""
    lines = [f"{json.dumps(key)}: {json.dumps(facts)}" for key, facts in surface.items()]
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def breaks(pinned, today):
    """A sentence for each change that could break a caller of the pinned surface."""
    found = [f"{key} is gone" for key in pinned if key not in today]
    for key, facts in today.items():
        is_output = key.startswith(OUTPUTS)
        if key in pinned:
            found += [
                f"{key}: {fact} was {pinned[key].get(fact)!r} and is {facts.get(fact)!r}"
                for fact in sorted(pinned[key].keys() | facts.keys())
                if not _is_kept(fact, pinned[key], facts, is_output)
                and not (fact == "default" and key.startswith(TUNED))
            ]
        elif facts.get("required") and not is_output and _had_members(key.rpartition(" > ")[0], pinned):
            found.append(f"{key} is new and required")
    return found


def _had_members(key, pinned):
    """A value that may now be an object too has no old caller who sends one."""
    return key == "setting" or (key in pinned and "object" in pinned[key].get("types", ["object"]))


def _is_kept(fact, before, after, is_output):
    old, new = before.get(fact), after.get(fact)
    if fact == "required":
        return new >= old if is_output else new <= old
    if fact == "types" and is_output:
        return set(new) <= set(old)
    if fact in MAY_GROW:
        # With no list of choices, anything goes.
        return (fact == "choices" and new is None) or (old is not None and set(old) <= set(new or ()))
    if fact in LOWER_BOUNDS + UPPER_BOUNDS:
        return new is None or (old is not None and (new <= old if fact in LOWER_BOUNDS else new >= old))
    if fact == "position":
        return old in (None, new)
    if fact == "default" and before.get("required"):
        return True
    return old == new and isinstance(old, bool) == isinstance(new, bool)


def commands(name, command):
    yield f"command > {name}", {}
    position = 0
    for parameter in command.params:
        is_argument = parameter.param_type_name == "argument"
        position += is_argument
        facts = {} if is_argument else {"names": sorted([*parameter.opts, *parameter.secondary_opts])}
        facts |= {
            "takes": "nothing" if getattr(parameter, "is_flag", False) else "a value",
            "many": parameter.multiple or parameter.nargs != 1,
            "required": parameter.required,
            "default": parameter.default,
        }
        if get_origin(annotation := parameter.type_descriptor.validation_annotation) is Literal:
            facts["choices"] = get_args(annotation)
        bounds = {"minimum": parameter.min, "maximum": parameter.max}
        facts |= {fact: bound for fact, bound in bounds.items() if bound is not None}
        yield f"command > {name} > {f'argument {position}' if is_argument else parameter.opts[0]}", facts
    for child, subcommand in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {child}", subcommand)


def settings_schema():
    with tempfile.TemporaryDirectory() as project:
        Path(project, "adloom.toml").touch()
        schema = type(load_settings(project)).model_json_schema()
    del schema["properties"]["root"]  # the project's folder, which no one sets
    return schema


def message_schemas():
    """The published schemas, which another test holds to the code."""
    for file in sorted((ROOT / "docs/schemas").glob("*.json")):
        yield f"message > {file.stem}", json.loads(file.read_text())


def fields(path, schema, definitions=None):
    """Every field under a JSON Schema, at any depth. A * stands for any key or item."""
    definitions = schema.get("$defs", {}) if definitions is None else definitions
    if path.count(" > ") == 1 and path.startswith("message"):
        yield path, {}
    for form in _forms(schema, definitions):
        inner = dict(form.get("properties", {}))
        for key in ("items", "additionalProperties"):
            if isinstance(form.get(key), dict):
                inner["*"] = form[key]
        for name, field in inner.items():
            forms = _forms(field, definitions)
            facts = {
                "types": sorted({_type(each) for each in forms}),
                "required": name in form.get("required", ()),
            }
            if "default" in field and not any("properties" in each for each in forms):
                facts["default"] = field["default"]
            if choices := [value for each in forms for value in each.get("enum", ())]:
                facts["choices"] = sorted(choices)
            facts |= {k: each[k] for each in forms for k in LOWER_BOUNDS + UPPER_BOUNDS if k in each}
            yield f"{path} > {name}", facts
            yield from fields(f"{path} > {name}", field, definitions)


def _forms(schema, definitions):
    if "$ref" in schema:
        return _forms(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        return [form for each in schema["anyOf"] for form in _forms(each, definitions)]
    return [schema]


def _type(form):
    return form.get("type", "string" if "enum" in form else "any")


def python():
    for package in PUBLIC:
        module = import_module(f"adloom.{package}")
        for name in module.__all__:
            path, value = f"python > adloom.{package}.{name}", getattr(module, name)
            if inspect.isfunction(value):
                yield from _arguments(path, value)
            elif inspect.isclass(value) and not issubclass(value, Exception):
                yield from _arguments(path, value.__init__, is_method=True)
                yield from _methods(path, value)
            else:
                yield path, {}
    # The feature language's classes have no public names, so they go by how one is come by.
    for name, value in (("events", events), ("events.by()", events.by()), ("expression", user.id)):
        yield from _methods(f"python > {name}", type(value))
    yield from _methods("python > user", type(user))
    yield from _arguments("python > feature().__call__", type(feature(user.id)).__call__, is_method=True)


def _methods(path, kind):
    unused = ("__init__", "__repr__", "__setattr__", "__delattr__", "__replace__")
    for name, member in inspect.getmembers(kind):
        if name.startswith("__"):
            if inspect.isfunction(member) and name not in unused:
                yield f"{path}.{name}", {}  # an operator, whose arguments have no names for its user
        elif inspect.isfunction(member) and not name.startswith("_"):
            yield from _arguments(f"{path}.{name}", member, is_method=True)
        elif not name.startswith("_") and not hasattr(kind, "__dataclass_fields__"):
            yield f"{path}.{name}", {}


def _arguments(path, function, is_method=False):
    yield path, {}
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    for position, parameter in enumerate(parameters, start=1):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{path} > **", {}
        elif parameter.kind is parameter.VAR_POSITIONAL:
            yield f"{path} > *", {"position": position}
        else:
            facts = {"passed": PASSED[parameter.kind.name], "required": parameter.default is parameter.empty}
            if parameter.kind is not parameter.KEYWORD_ONLY:
                facts["position"] = position
            if not facts["required"]:
                default = parameter.default
                facts["default"] = default.__name__ if inspect.isfunction(default) else default
            yield f"{path} > {parameter.name}", facts


def pytest_plugin():
    plugin = entry_points(group="pytest11")["adloom"].load()
    for value in vars(plugin).values():
        if marker := getattr(value, "_fixture_function_marker", None):
            yield f"pytest > fixture {value.name}", {"scope": marker.scope}
    options = {}
    plugin.pytest_addoption(SimpleNamespace(addini=lambda name, *_, **given: options.update({name: given})))
    for name, given in options.items():
        yield f"pytest > ini option {name}", {"default": given.get("default")}
