"""JSON Schemas as llguidance takes them, and the keywords that it cannot enforce."""

import json
import re
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from lastword.core.events import Json

_OPTIONS = {
    # Free whitespace lets a model pad to the limit, and compact JSON makes some answer wrongly.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMA_HOLDERS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_SCHEMA_HOLDERS |= {"anyOf", "oneOf", "allOf"}
_VACUOUS: Json = {"uniqueItems": False, "propertyNames": {"type": "string"}}
_LOOKAHEADS = {
    # The grammar has no lookahead. These two starts, which zod gives an email address and
    # pydantic a decimal, say the same as a second pattern.
    r"^(?!\.)(?!.*\.\.)": r"^([^.]+\.)*[^.]*$",
    r"^(?!^[-+.]*$)": r"[^-+.]",
}


def prepare(schema: Any, unenforced: set[str]) -> Json:
    """A copy for the compiler. What had to be left out is added to `unenforced`."""
    cleaned = _clean(schema, unenforced)
    return {
        **(cleaned if isinstance(cleaned, dict) else {"allOf": [cleaned]}),
        "x-guidance": _OPTIONS,
    }


def _clean(schema: Any, unenforced: set[str]) -> Any:
    if isinstance(schema, list):
        return [_clean(item, unenforced) for item in schema]
    if not isinstance(schema, dict):
        return schema
    cleaned: Json = {}
    for key, value in schema.items():
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            cleaned[key] = {name: _clean(item, unenforced) for name, item in value.items()}
        elif key in _SCHEMA_HOLDERS:
            cleaned[key] = _clean(value, unenforced)
        elif key != "x-guidance" and (key not in _VACUOUS or _VACUOUS[key] != value):
            cleaned[key] = value
    if isinstance(pattern := cleaned.get("pattern"), str):
        _clean_pattern(cleaned, pattern, unenforced)
    return cleaned


def _clean_pattern(schema: Json, pattern: str, unenforced: set[str]) -> None:
    for start, equivalent in _LOOKAHEADS.items():
        if pattern.startswith(start):
            pattern = schema["pattern"] = "^" + pattern.removeprefix(start)
            schema["allOf"] = [*schema.get("allOf", ()), {"pattern": equivalent}]
    if not _compiles(pattern):
        del schema["pattern"]
        unenforced.add("pattern")


@lru_cache(maxsize=1024)
def _compiles(pattern: str) -> bool:
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    return not LLMatcher.validate_grammar(grammar)


def keywords_in(warnings: list[str]) -> set[str]:
    """The keywords that the compiler's warnings say it passed over."""
    keywords: set[str] = set()
    for warning in warnings:
        if listed := re.search(r"Unimplemented keys: (\[.*?\])", warning):
            keywords.update(json.loads(listed[1]))
        elif "min/maxProperties" in warning:
            keywords.update(("minProperties", "maxProperties"))
        elif named := re.search(r"\b(format|oneOf|patternProperties)\b", warning):
            keywords.add(named[1])
        else:
            keywords.add(warning)
    return keywords
