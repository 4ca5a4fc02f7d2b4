"""The second opinion: does a finished answer or call satisfy its schema?

The verdict is jsonschema-rs's, which shares no code with the grammar. A violation holds nothing
that the model wrote, so it can be logged, and no guard has to read it.
"""

from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec
from jsonschema_rs import Draft202012Validator, ValidationError

from lastword.core.events import Json, Violation
from lastword.core.schemas.references import child_path
from lastword.core.schemas.schema import Schema

MAX_VIOLATIONS = 20
_STEP = "x-step"
_BASE_STEPS = 5_000


def violations(schema: Schema, text: str) -> list[Violation]:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return [Violation("", "json")]
    try:
        if _validator(schema).is_valid(value):
            return []
        errors = _errors(schema, value, _BASE_STEPS + len(text))
    except ValueError:  # The value is nested deeper than the validator reads.
        return [Violation("", "json")]
    found = dict.fromkeys(_violation(error, schema) for error in errors)
    return list(islice(found, MAX_VIOLATIONS)) or [Violation("", "$ref")]


def _compile(schema: Schema, definitions: Json, **options: Any) -> Draft202012Validator:
    document = {"allOf": [schema.root], "$defs": definitions}
    return Draft202012Validator(document, validate_formats=True, offline=True, **options)


@lru_cache(maxsize=64)
def _validator(schema: Schema) -> Draft202012Validator:
    return _compile(schema, schema.definitions)


def _errors(schema: Schema, value: Any, steps: int) -> list[ValidationError]:
    """The errors that can be found by following at most `steps` references.

    A verdict takes linear time, but the errors under a recursive union can be exponentially many.
    """

    class Step:
        """A keyword that holds until the steps are used up."""

        def __init__(self, *_: Any) -> None:
            pass

        def validate(self, _: Any) -> None:
            nonlocal steps
            steps -= 1
            if steps < 0:
                raise ValueError

    metered = {
        name: {"if": {_STEP: True}, "then": definition}
        for name, definition in schema.definitions.items()
    }
    return list(_compile(schema, metered, keywords={_STEP: Step}).iter_errors(value))


def _violation(error: ValidationError, schema: Schema) -> Violation:
    path = ""
    for step in error.instance_path:
        is_models_own = isinstance(step, str) and step not in schema.names
        path = child_path(path, "*" if is_models_own else step)
    keyword = error.kind.name
    if keyword == "required":
        path = child_path(path, error.kind.as_dict()["property"])
    return Violation(path, "false" if keyword == "falseSchema" else keyword)
