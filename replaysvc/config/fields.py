"""The base of the model's classes, and the types of their fields.

Each type pairs a reader with the name of its JSON Schema, which `schema.py` defines.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pydantic
from pydantic import BeforeValidator, PlainSerializer, PlainValidator, WithJsonSchema

from replaysvc.config import documents, limits, values
from replaysvc.specs import nests
from replaysvc.specs.differences import describe
from replaysvc.specs.messages import Fault, FieldError, closest, shown, unknown_key

if TYPE_CHECKING:
    from typing_extensions import Self

DEFINITION_KEY = "$definition"


class Model(pydantic.BaseModel):
    """A frozen part of a configuration. A mistake raises FieldError, never pydantic's error."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            raise FieldError.of(list(_faults(error, type(self)))) from None

    @classmethod
    def model_validate(cls, obj: Any, **options: Any) -> Self:
        try:
            return super().model_validate(obj, **options)
        except pydantic.ValidationError as error:
            raise FieldError.of(list(_faults(error, cls))) from None


def _faults(error: pydantic.ValidationError, model: type[Model]) -> Iterator[Fault]:
    """Rewords pydantic's errors as faults. Those of nested models are faults already."""
    found = error.errors(include_url=False)
    known = list(model.model_fields)
    misspelt = {closest(x["loc"][0], known) for x in found if x["type"] == "extra_forbidden"}
    for finding in found:
        path, cause = finding["loc"], finding.get("ctx", {}).get("error")
        if isinstance(cause, FieldError):
            yield from (Fault((*path, *inner), message) for inner, message in cause.faults)
        elif finding["type"] == "extra_forbidden":
            yield Fault(path, unknown_key(path[0], known))
        elif finding["type"] == "missing":
            if path[0] not in misspelt:
                yield Fault((), f"needs the key {path[0]!r}")
        elif finding["type"] in ("model_type", "dict_type"):
            wanted = _EXAMPLES.get(path[0] if len(path) == 1 else "", "a mapping of settings")
            yield Fault(path, f"must be {wanted}, not {shown(finding['input'])}")
        else:
            yield Fault(path, str(cause or finding["msg"]))


_EXAMPLES: dict[str | int, str] = {
    "environment": "a mapping with `observation` and `action`",
    "tables": "a mapping of names to tables",
    "steps": "an empty mapping, {}",
    "n_step": "a mapping such as {steps: 5, discount: 0.99}",
    "sequence": "a mapping such as {length: 80, period: 40}",
    "episode": "a mapping such as {max_length: 1001}",
    "rate_limit": "a mapping such as {min_size: 1000, samples_per_insert: 32}",
}


def described(definition: str, **bounds: float) -> WithJsonSchema:
    return WithJsonSchema({DEFINITION_KEY: definition, **bounds})


def choice_schema(words: Collection[str]) -> dict[str, Any]:
    """A schema that offers these words, and admits any spelling that `values.choice` takes."""

    def loosely(word: str) -> str:
        letters = (f"[{x}{x.upper()}]" if x.isalpha() else x for x in word)
        return "".join(letters).replace("_", "[-_ ]")

    pattern = f"^({'|'.join(map(loosely, words))})$"
    return {"anyOf": [{"enum": list(words)}, {"type": "string", "pattern": pattern}]}


def _whole(least: int) -> BeforeValidator:
    return BeforeValidator(lambda value: values.whole(value, least, limits.MAX_INT32))


def _whole_schema(least: int) -> WithJsonSchema:
    return described("Whole", minimum=least, maximum=limits.MAX_INT32)


def _finite(*, zero: bool) -> BeforeValidator:
    return BeforeValidator(lambda value: values.finite(value, zero=zero))


def _read_slack(value: Any) -> float | tuple[float, ...]:
    if not isinstance(value, list | tuple):
        return float(values.number(value))
    if len(value) != 2:
        raise FieldError("must be one number, or two: [lowest, highest]")
    return tuple(float(values.number(bound)) for bound in value)


def _read_names(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    names = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return tuple(sorted(set(map(values.name, names))))


def _read_discount(value: Any, depth: int = 0) -> Any:
    """The agent's discount: a number, a list of them or a mapping of those."""
    if depth > limits.MAX_NEST_DEPTH:
        raise FieldError(f"nested more than {limits.MAX_NEST_DEPTH} levels deep: flatten it")
    if nests.is_named_tuple(value):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _read_discount(child, depth + 1) for key, child in value.items()}
    if isinstance(value, list | tuple) or np.ndim(value):
        return tuple(_read_discount(child, depth + 1) for child in value)
    if not 0 <= (discount := float(values.number(value))) <= 1:
        raise FieldError(f"must be from 0 to 1, not {discount:g}")
    return discount


def _read_signature(document: Any) -> nests.Nest:
    if isinstance(document, str):
        return values.choice(document, ["unchecked"])
    return documents.nest_from_document(document, open_sizes=True)


def _write_signature(nest: nests.Nest) -> Any:
    return nest if nest == "unchecked" else documents.nest_to_document(nest)


def _read_numbers(document: Any) -> nests.Nest:
    nest = documents.nest_from_document(document)
    for leaf in nests.leaves(nest):
        if leaf.encoded.dtype.hasobject:
            raise FieldError(f"returns are computed from it, so keep {describe(leaf)} in extras")
    return nest


def _reader(**options: bool) -> PlainValidator:
    return PlainValidator(lambda document: documents.nest_from_document(document, **options))


Count = Annotated[int, _whole(1), _whole_schema(1)]
EpisodeRows = Annotated[int, _whole(2), _whole_schema(2)]
Uses = Annotated[int, _whole(0), _whole_schema(0)]
Exponent = Annotated[float, _finite(zero=True), described("Number", minimum=0)]
Ratio = Annotated[float, _finite(zero=False), described("Number", exclusiveMinimum=0)]
Slack = Annotated[float | tuple[float, float], BeforeValidator(_read_slack), described("Numbers")]
Flag = Annotated[bool, BeforeValidator(values.flag), described("Flag")]
Name = Annotated[str, BeforeValidator(values.name)]
Names = Annotated[tuple[str, ...], BeforeValidator(_read_names), described("Names")]
Discount = Annotated[
    Any,
    PlainValidator(lambda value: _read_discount(value)),
    PlainSerializer(documents.plain_numbers),
    described("Discount"),
]

_NEST_WRITER = PlainSerializer(documents.nest_to_document)
Arrays = Annotated[Any, _reader(), _NEST_WRITER, described("Nest")]
Numbers = Annotated[Any, PlainValidator(_read_numbers), _NEST_WRITER, described("Nest")]
Observation = Annotated[Any, _reader(stacks=True), _NEST_WRITER, described("Nest")]
Extras = Annotated[
    Arrays, BeforeValidator(lambda value: () if value is None else value), described("Extras")
]
Signature = Annotated[
    Any, PlainValidator(_read_signature), PlainSerializer(_write_signature), described("Signature")
]
