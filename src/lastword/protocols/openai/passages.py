"""The fields that Chat and Completions bodies share, as a guard is to read them."""

from lastword.protocols.openai.request import Options
from lastword.protocols.passages import BodyLayout, Data, Fields, Prose, Skip, skipped

NAMED_SCHEMA: dict[str, BodyLayout] = {
    "type": Skip.KEYWORD,
    "name": Prose("schema"),
    "description": Prose("schema"),
    "schema": Data("schema"),
    "strict": Skip.ALWAYS,
}
FUNCTION: dict[str, BodyLayout] = {
    "type": Skip.KEYWORD,
    "name": Prose("tools"),
    "description": Prose("tools"),
    "parameters": Data("tools"),
    "strict": Skip.ALWAYS,
}
OPTIONS: dict[str, BodyLayout] = {
    # All the options but those below are numbers and switches.
    **skipped(*Options.__struct_fields__, "detectors", "logprobs"),
    "stop": Prose("other"),
    "response_format": Fields({**NAMED_SCHEMA, "json_schema": Fields(NAMED_SCHEMA)}),
    "structured_outputs": Fields(
        {
            "json": Data("schema", may_be_text=True),
            "json_object": Skip.ALWAYS,
            **dict.fromkeys(("regex", "choice", "grammar"), Prose("schema")),
        }
    ),
}
