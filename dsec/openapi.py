"""The OpenAPI description of a server, derived from its routes and their types."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from dsec import __version__, api

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_BINARY: Json = {"schema": {"type": "string", "format": "binary"}}
_IDEMPOTENCY_KEY = {
    "name": api.IDEMPOTENCY_HEADER,
    "in": "header",
    "description": "A request that is sent again with the same key acts once.",
    "schema": {"type": "string", "maxLength": api.MAX_KEY_CHARACTERS, "pattern": "^[ -~]*$"},
}


def describe(routes: Sequence[api.Route[Any, Any]]) -> Json:
    kinds = [api.ErrorReply, *(kind for route in routes for kind in (route.request, route.reply))]
    references, schemas = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    schema_of = dict(zip(kinds, references, strict=True))
    names = {route: name for name, route in vars(api).items() if isinstance(route, api.Route)}
    paths: dict[str, Json] = {}
    for route in routes:
        request = schemas[schema_of[route.request]["$ref"].rpartition("/")[2]]
        name = names.get(route) or re.sub(r"\W+", "_", route.method + route.path)
        paths.setdefault(route.path, {})[route.method.lower()] = {
            "operationId": name.lower(),
            **_inputs(route, request),
            "responses": {
                "200": {"description": "Done.", "content": _reply(route, schema_of[route.reply])},
                "default": {"$ref": "#/components/responses/Error"},
            },
            **({"security": []} if route is api.HEALTH else {}),
        }
    error = {"description": "Refused, or failed.", "content": _json(schema_of[api.ErrorReply])}
    return {
        "openapi": "3.1.0",
        "info": {"title": "DSec", "version": __version__},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": schemas,
            "responses": {"Error": error},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _inputs(route: api.Route[Any, Any], request: Json) -> Json:
    """The fields of its request go into the path, and then into the body or the query."""
    in_path = re.findall(r"\{(\w+)\}", route.path)
    fields = dict(request["properties"])
    parameters = [_parameter(name, "path", fields.pop(name), True) for name in in_path]
    required = [name for name in request["required"] if name in fields]
    inputs: Json = {"parameters": parameters}
    if "description" in request:
        inputs["description"] = request["description"]
    if route.method == "POST":
        parameters.append(_IDEMPOTENCY_KEY)
        body = request | {"properties": fields, "required": required}
        inputs["requestBody"] = {"required": True, "content": _json(body)}
    else:
        parameters += [_parameter(n, "query", field, n in required) for n, field in fields.items()]
    if route.method == "PUT":
        inputs["requestBody"] = {"required": True, "content": {route.media_type: _BINARY}}
    return inputs


def _parameter(name: str, place: str, schema: Json, required: bool) -> Json:
    # A URL has no null: such a field is left out.
    if "anyOf" in schema:
        schema = {"anyOf": [each for each in schema["anyOf"] if each != {"type": "null"}]}
    return {"name": name, "in": place, "required": required, "schema": schema}


def _reply(route: api.Route[Any, Any], schema: Json) -> Json:
    return {route.media_type: _BINARY} if route.reply is bytes else _json(schema)


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
