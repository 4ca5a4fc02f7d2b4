"""The options that Chat and Completions requests share."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import (
    ANY_OBJECT,
    Constraint,
    Delivery,
    Envelope,
    Generation,
    Input,
    Origin,
    Request,
)
from lastword.protocols.codec import Count, Positive, stops
from lastword.protocols.foreign import OTHER_SERVERS, fields_set
from lastword.protocols.sampling import SamplingOptions, TokenLimit, token_limit


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Json | None = None
    strict: bool | None = None


class _ResponseFormat(NamedSchema, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class _StructuredOutputs(Struct):
    json: Json | str | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class Options(SamplingOptions, kw_only=True):
    model: str | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    min_tokens: Count | None = None
    n: Positive | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[Count] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    echo: bool | None = None

    def request(
        self, origin: Origin, given: Input, foreign: Sequence[str] = (), **own: Any
    ) -> Request:
        """`own` are the fields of `Generation` that only this protocol has."""
        older_limit = token_limit("max_tokens", self.max_tokens)
        limit = token_limit("max_completion_tokens", self.max_completion_tokens)
        unread = [
            n for n in fields_set(origin.body, OTHER_SERVERS) if n not in self.__struct_fields__
        ]
        generation = Generation(
            n=self.n or 1,
            sampling=self.sampling(),
            max_tokens=older_limit if limit is None else limit,
            min_tokens=self.min_tokens or 0,
            ignore_eos=bool(self.ignore_eos),
            stop=stops(self.stop),
            stop_token_ids=tuple(self.stop_token_ids or ()),
            include_stop=bool(self.include_stop_str_in_output),
            repetition_detection=self.repetition_detection,
            constraint=self._constraint(),
            foreign=(*foreign, *unread),
            **own,
        )
        usage = self.stream_options or _StreamOptions()
        delivery = Delivery(
            stream=bool(self.stream),
            final_usage=bool(usage.include_usage),
            running_usage=bool(usage.include_usage and usage.continuous_usage_stats),
            needs_token_ids=bool(origin.body.get("return_token_ids")),
        )
        return Request(given, generation, delivery, Envelope(model=self.model or "", origin=origin))

    def _constraint(self) -> Constraint | None:
        found = _structured(self.structured_outputs) if self.structured_outputs else []
        if (format_ := self.response_format) and format_.type != "text":
            named = format_.json_schema or format_  # Some clients put the schema beside the type.
            found.append(schema_constraint(format_.type, named, "response_format"))
        if len(found) > 1:
            message = "give only one of response_format and the kinds of structured_outputs"
            raise RequestError(message, "structured_outputs")
        return found[0] if found else None


def schema_constraint(kind: str, named: NamedSchema, param: str) -> Constraint:
    if named.schema or (kind == "json_schema" and named.schema is not None):
        return Constraint("json", named.schema, bool(named.strict), param)
    if kind == "json_schema":
        raise RequestError(f"{param} of type json_schema needs a schema", param)
    return Constraint("json", ANY_OBJECT, param=param)


def _structured(outputs: _StructuredOutputs) -> list[Constraint]:
    param, schema = "structured_outputs", outputs.json
    try:
        schema = msgspec.json.decode(schema) if isinstance(schema, str) else schema
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"{param}.json is not JSON: {error}", param) from None
    options = [
        Constraint("json", schema, param=param),
        Constraint("json", ANY_OBJECT if outputs.json_object else None, param=param),
        Constraint("regex", outputs.regex, param=param),
        Constraint("choice", outputs.choice, param=param),
        Constraint("grammar", outputs.grammar, param=param),
    ]
    if not (found := [option for option in options if option.source is not None]):
        raise RequestError(f"{param} needs json, json_object, regex, choice or grammar", param)
    return found
