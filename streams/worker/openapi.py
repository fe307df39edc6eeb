"""The OpenAPI document of a worker's routes, from the one definition of the messages."""

from importlib.metadata import version
from typing import Any

import msgspec

from adloom.schemas.json_schemas import EVENT_HAS_A_SUBJECT
from adloom.schemas.messages import INPUTS, Accepted, Health, Problem, Request, Result, WorkerState
from adloom.schemas.settings import Settings
from adloom.schemas.urls import TRACKING_PATH
from adloom.streams.worker.input_routes import MAX_MESSAGES

Json = dict[str, Any]

_TYPES = [*INPUTS.values(), Request, Result, Accepted, Problem, Health, WorkerState]
_SCHEMAS = "#/components/schemas/"
_JSON_TYPES = {"string": ["string", "integer"], "int": ["integer"], "float": ["number"], "bool": ["boolean"]}


def openapi(settings: Settings) -> Json:
    _, schemas = msgspec.json.schema_components(_TYPES, ref_template=_SCHEMAS + "{name}")
    schemas["Event"] |= EVENT_HAS_A_SUBJECT
    attributes = settings.attributes
    context = attributes.context_types
    declared = {
        "Ad": attributes.ad_types,
        "Event": context,
        "Request": context,
        "Candidate": attributes.candidate_types,
    }
    for name, types in declared.items():
        properties = {
            key: {"type": [*_JSON_TYPES.get(t.kind, ["array"]), "null"]} for key, t in types.items()
        }
        schemas[name]["properties"]["attributes"] = {"type": ["object", "null"], "properties": properties}
    return {
        "openapi": "3.1.0",
        "info": {"title": "adloom", "version": version("adloom")},
        "security": [{"token": []}] if settings.http.token else [],
        "paths": {**_for_servers(), **_for_browsers(), **_for_operators()},
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _for_servers() -> Json:
    result, problem = _named(Result), _named(Problem)
    refusals = {
        **_UNAUTHORIZED,
        "408": _reply("The body came too slowly", problem),
        "413": _reply("The body is past a limit", problem),
    }
    ranking = {
        "200": _reply("The ranked ads", result),
        "400": _reply("The request is invalid", result),
        "500": _reply("The request failed", result),
        "503": _reply("It would be late, or the worker is not ready", {"anyOf": [result, problem]}),
    }
    paths = {"/rank": {"post": _operation("rank", "Rank ads", ranking | refusals, _named(Request))}}
    sending = {
        "202": _reply("Kafka has them all", _named(Accepted)),
        "400": _reply("One is bad, and none was sent", problem),
        "403": _reply("The caller is another site's page", problem),
        "503": _reply("Kafka may not have them all", problem),
    }
    for kind, type_ in INPUTS.items():
        body = {"anyOf": [_named(type_), {"type": "array", "items": _named(type_), "maxItems": MAX_MESSAGES}]}
        paths[f"/{kind}"] = {"post": _operation(f"send_{kind}", f"Send {kind}", sending | refusals, body)}
    return paths


def _for_browsers() -> Json:
    def text(description: str) -> Json:
        return _reply(description, {"type": "string"}, "text/plain")

    forged = {"404": text("The id is not this project's")}
    pixel = {"200": _reply("A transparent pixel", {}, "image/gif"), **forged}
    logged = {"204": {"description": "There is nowhere to go"}, "403": text("A prefetch"), **forged}
    onward = {
        "302": {
            "description": "To the ad's landing_url",
            "headers": {"Location": {"schema": {"type": "string"}}},
        },
        "410": text("The ad was deleted"),
        "503": text("The worker is starting"),
    }
    return {
        f"{TRACKING_PATH}/{type_}/{{decision_id}}": {
            "parameters": [
                {"name": "decision_id", "in": "path", "required": True, "schema": {"type": "string"}}
            ],
            "get": _operation(f"track_{type_}", f"Log the {type_}", got) | _OPEN,
            "post": _operation(f"beacon_{type_}", f"Log the {type_} from a script", posted) | _OPEN,
        }
        for type_, got, posted in (("impression", pixel, pixel), ("click", logged | onward, logged))
    }


def _for_operators() -> Json:
    health = _named(Health)
    ready = {"200": _reply("It does", health), "503": _reply("It does not", health)}
    state = {"200": _reply("The state", _named(WorkerState)), "503": _reply("Not ready", _named(Problem))}
    metrics = {"200": _reply("In Prometheus's format", {"type": "string"}, "text/plain")}
    document = {"200": _reply("OpenAPI 3.1", {"type": "object"})}
    operations = {
        "/healthz": _operation("healthz", "Whether the process lives", {"200": _reply("It does", health)})
        | _OPEN,
        "/readyz": _operation("readyz", "Whether it takes work", ready) | _OPEN,
        "/state": _operation("state", "What the worker has folded", state | _UNAUTHORIZED),
        "/metrics": _operation("metrics", "The metrics", metrics | _UNAUTHORIZED),
        "/openapi.json": _operation("openapi", "This document", document | _UNAUTHORIZED),
    }
    return {path: {"get": operation} for path, operation in operations.items()}


def _operation(name: str, summary: str, responses: Json, body: Json | None = None) -> Json:
    sent = (
        {"requestBody": {"required": True, "content": {"application/json": {"schema": body}}}} if body else {}
    )
    return {"operationId": name, "summary": summary, **sent, "responses": responses}


def _reply(description: str, schema: Json, media_type: str = "application/json") -> Json:
    return {"description": description, "content": {media_type: {"schema": schema}}}


def _named(type_: type) -> Json:
    return {"$ref": _SCHEMAS + type_.__name__}


_OPEN: Json = {"security": []}
_UNAUTHORIZED = {"401": _reply("The token is missing or wrong", _named(Problem))}
