"""The options that Chat and Completions requests share."""

from collections.abc import Mapping, Sequence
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
    Sampling,
)
from lastword.protocols.codec import (
    Count,
    Fraction,
    Positive,
    Temperature,
    TopK,
    stops,
)

Penalty = Annotated[float, Meta(ge=-2, le=2)]

_FOREIGN = {
    # Other servers' fields that change a reply, with the value at which they do nothing.
    "best_of": 1,
    "suffix": "",
    "use_beam_search": False,
    "length_penalty": 1,
    "typical_p": 1,
    "mirostat": 0,
    "repeat_penalty": 1,
    "skip_special_tokens": True,
    "modalities": ["text"],
    **dict.fromkeys(["audio", "web_search_options", "documents"]),
    **dict.fromkeys(
        ["chat_template", "truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds"]
    ),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"]),
    **dict.fromkeys(["grammar", "json_schema", "bad_words", "allowed_token_ids", "n_predict"]),
    "reasoning_budget_message": "",
}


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


class Options(Struct, kw_only=True):
    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count | None = None
    n: Positive | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[Count] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: int | None = None
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    echo: bool | None = None

    def request(
        self, origin: Origin, given: Input, foreign: Sequence[str] = (), **own: Any
    ) -> Request:
        """`own` are the fields of `Generation` that only this protocol has."""
        limit = self.max_completion_tokens
        generation = Generation(
            n=self.n or 1,
            sampling=self._sampling(),
            max_tokens=self.max_tokens if limit is None else limit,
            min_tokens=self.min_tokens or 0,
            ignore_eos=bool(self.ignore_eos),
            stop=stops(self.stop),
            stop_token_ids=tuple(self.stop_token_ids or ()),
            include_stop=bool(self.include_stop_str_in_output),
            constraint=self._constraint(),
            foreign=(*foreign, *_foreign_fields(origin.body)),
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

    def _sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
        )

    def _constraint(self) -> Constraint | None:
        found = _structured(self.structured_outputs) if self.structured_outputs else []
        if (format_ := self.response_format) and format_.type != "text":
            named = format_.json_schema or format_  # Some clients put the schema beside the type.
            found.append(schema_constraint(format_.type, named, "response_format"))
        if len(found) > 1:
            message = "give only one of response_format and the kinds of structured_outputs"
            raise RequestError(message, "structured_outputs")
        return found[0] if found else None


def _foreign_fields(body: Mapping[str, Any]) -> list[str]:
    """Other servers' fields that are set to something which would change the reply."""
    return [
        name for name in body if name in _FOREIGN and body[name] not in (None, [], _FOREIGN[name])
    ]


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
