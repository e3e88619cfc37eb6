"""The JSON Schema of replay.yaml, for editors. The loader checks more than a schema can."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from replaysvc.config import fields
from replaysvc.config.loading import ANCHOR_PREFIX
from replaysvc.config.model import FORMAT_VERSION, KIND_KEYS, Config
from replaysvc.config.sampling import SELECTOR_NAMES
from replaysvc.specs import nests

_PREFIX = "#/definitions/"


class _Generator(GenerateJsonSchema):
    # The default reward and discount are leaves, which the schema does without.
    ignored_warning_kinds = {"non-serializable-default"}  # noqa: RUF012


def json_schema() -> dict[str, Any]:
    template = _PREFIX + "{model}"
    schema = _tidied(Config.model_json_schema(ref_template=template, schema_generator=_Generator))
    definitions = schema.pop("$defs") | _value_definitions() | _nest_definitions()
    schema["properties"]["version"] = {"const": FORMAT_VERSION}
    schema["properties"]["tables"]["minProperties"] = 1
    definitions["Table"]["oneOf"] = [{"required": [key]} for key in KIND_KEYS]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "replay.yaml",
        **schema,
        "patternProperties": {f"^{ANCHOR_PREFIX}": {}},
        "definitions": dict(sorted(definitions.items())),
    }


def _tidied(schema: Any) -> Any:
    """Pydantic's schema with references to our definitions, and without its titles."""
    if isinstance(schema, list):
        return [_tidied(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    tidy = {key: _tidied(part) for key, part in schema.items() if key != "title"}
    if not isinstance(tidy.get("default"), str | int | float):
        tidy.pop("default", None)
    if fields.DEFINITION_KEY in tidy:
        tidy["allOf"] = [_use(tidy.pop(fields.DEFINITION_KEY))]
    return tidy


def _use(name: str) -> dict[str, Any]:
    return {"$ref": _PREFIX + name}


def _any_of(*options: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": list(options)}


def _list_of(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": part}


def _mapping_of(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": part}


def _exactly(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    closed = {"type": "object", "additionalProperties": False}
    return {**closed, "properties": properties, "required": list(required)}


def _value_definitions() -> dict[str, Any]:
    # Depending on its version of YAML, an editor takes 1_000_000 or 1e6 for text.
    typed_number = {
        "type": "string",
        "pattern": r"^[-+]?(\.?[0-9][0-9_,. ]*([eE][-+]?[0-9]+)?|inf)$",
    }
    fraction = {"allOf": [_use("Number")], "minimum": 0, "maximum": 1}
    exponent = {"allOf": [_use("Number")], "minimum": 0}
    return {
        "Whole": _any_of({"type": "integer"}, typed_number),
        "Number": _any_of({"type": "number"}, typed_number),
        "Numbers": _any_of(_use("Number"), _list_of(_use("Numbers"))),
        "Flag": _any_of({"type": "boolean"}, fields.choice_schema(["yes", "no", "on", "off"])),
        "Names": _any_of({"type": "string"}, _list_of({"type": "string"})),
        "Discount": _any_of(fraction, _list_of(_use("Discount")), _mapping_of(_use("Discount"))),
        "Selector": _any_of(
            fields.choice_schema(SELECTOR_NAMES), _exactly({"prioritized": exponent}, "prioritized")
        ),
    }


def _nest_definitions() -> dict[str, Any]:
    size = _any_of(_use("Whole"), {"type": "null"})
    quality = {"allOf": [_use("Whole")], "minimum": 1, "maximum": 100}
    leaf = {
        "shape": _any_of(_use("Whole"), _list_of(size)),
        "dtype": fields.choice_schema([*nests.DTYPE_NAMES, "string"]),
        "minimum": _use("Numbers"),
        "maximum": _use("Numbers"),
        "frame_stack_axis": _use("Whole"),
        "max_length": _use("Whole"),
        "codec": _any_of(fields.choice_schema(["jpeg"]), _exactly({"jpeg": quality}, "jpeg")),
    }
    named_tuple = {"namedtuple": {"type": "string"}, "fields": _mapping_of(_use("Nest"))}
    return {
        "Leaf": {"description": "The type of one array.", **_exactly(leaf, "dtype")},
        "Nest": _any_of(
            _use("Leaf"),
            _exactly(named_tuple, "namedtuple", "fields"),
            _mapping_of(_use("Nest")),
            _list_of(_use("Nest")),
        ),
        "Extras": _any_of(_use("Nest"), {"type": "null"}),
        "Signature": _any_of({"const": "unchecked"}, _use("Nest")),
    }
