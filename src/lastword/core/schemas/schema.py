"""A JSON Schema of any draft, or of none, rewritten as a clean one of draft 2020-12.

The grammar, the validator and the reader of tagged arguments all work from the clean schema, so
they cannot disagree on what the caller meant. In a clean schema:

- every keyword constrains something, and has a value of the right type;
- `true` is `{}`, and `type` is a list;
- every `$ref` is `#/$defs/N`, and resolves.

Reading never fails. A keyword that cannot be understood is left out, and listed in `gaps`.
"""

import re
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from jsonschema_rs import Draft202012Validator

from lastword.core.events import Json
from lastword.core.schemas.references import Location, References, child_path

Subschema: TypeAlias = Json | Literal[False]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_TYPE_NAMES = {name: name for name in TYPES} | {
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "str": "string",
    "float": "number",
    "double": "number",
    "int": "integer",
    "bool": "boolean",
    "none": "null",
}
_SINGLE = {"additionalProperties", "propertyNames", "unevaluatedProperties", "not"}
_SINGLE |= {"items", "contains", "unevaluatedItems", "if", "then", "else"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_COUNTS = {
    limit + what
    for limit in ("min", "max")
    for what in ("Length", "Items", "Properties", "Contains")
}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_PLAIN = {"pattern": str, "format": str, "uniqueItems": bool, "enum": list}
_KEYWORDS = {*_SINGLE, *_LISTS, *_MAPS, *_COUNTS, *_BOUNDS, *_PLAIN}
_KEYWORDS |= {"$ref", "type", "const", "required", "multipleOf", "dependentRequired"}
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "const"}

_OLD_DRAFT = re.compile(r"draft-0[3-7]")
_PATTERN_PIECE = re.compile(r"(\\[dwsDWS]-)|\\[pPux]\{\w[^{}]*\}|\\.|\{\d+(?:,\d*)?\}|([{}])", re.S)


class Gap(NamedTuple):
    """A keyword that is not enforced."""

    keyword: str
    path: str
    """A JSON Pointer to the schema that holds it, in the caller's document."""


class _UnreadableError(Exception):
    """A keyword's value is not of the kind that the keyword takes."""


class Schema:
    def __init__(self, source: Any) -> None:
        self.gaps: list[Gap] = []
        self.names: set[str] = set()
        """Every property name that the schema mentions."""
        self.definitions: dict[str, Subschema] = {}
        self._source = source
        self._kept: list[Json] = []
        """Every schema that was read, so that no id below can pass to another object."""
        self._paths: dict[int, str] = {}
        self._descriptions: dict[int, str] = {}
        self._targets: list[Location] = []
        self._numbers: dict[str, int] = {}
        draft = source.get("$schema") if isinstance(source, dict) else None
        self._ref_hides_siblings = bool(_OLD_DRAFT.search(str(draft)))
        self.root = self._read(source, "")
        # Reading a target can add more of them. A loop, not recursion, follows chains of any length.
        for number, target in enumerate(self._targets):
            self.definitions[str(number)] = self._read(*target) if target.path else self.root

    def target(self, reference: str) -> Subschema:
        return self.definitions[reference.rpartition("/")[2]]

    def path_of(self, subschema: Json) -> str:
        return self._paths.get(id(subschema), "")

    def description_of(self, subschema: Json) -> str | None:
        return self._descriptions.get(id(subschema))

    @cached_property
    def _references(self) -> References:
        return References(self._source)

    def _read(self, source: Any, path: str) -> Subschema:
        if source is False:
            return False
        if isinstance(source, str):  # Shorthand, as in `"properties": {"city": "string"}`.
            source = {"type": source}
        if not isinstance(source, dict):
            if source not in (True, None, []):
                self.gaps.append(Gap("type", path))
            return {}
        clean: Json = {}
        for keyword, value in self._modernized(source).items():
            try:
                if (kept := self._keyword(source, keyword, value, path)) is not None:
                    clean[keyword] = kept
            except _UnreadableError:
                self.gaps.append(Gap(keyword, path))
                if keyword == "patternProperties":  # Now nothing says which keys are additional.
                    source = source | {"additionalProperties": None}
        if source.get("additionalProperties") is None:
            clean.pop("additionalProperties", None)
        self._kept.append(clean)
        self._paths[id(clean)] = path
        if isinstance(description := source.get("description"), str):
            self._descriptions[id(clean)] = description.strip()
        self.names.update(clean.get("properties", ()), clean.get("required", ()))
        is_nullable = source.get("nullable") is True or source.get("x-nullable") is True
        return _or_null(clean) if is_nullable else clean

    def _modernized(self, source: Json) -> Json:
        """The schema's own keywords, as draft 2020-12 spells them. Their values are unchecked."""
        reference = source.get("$ref") or source.get("$dynamicRef") or source.get("$recursiveRef")
        if reference and self._ref_hides_siblings:
            return {"$ref": reference}
        keywords = {k: v for k, v in source.items() if k in _KEYWORDS and v is not None}
        if reference:
            keywords["$ref"] = reference
        if "const" in source and source["const"] is None:
            keywords["enum"] = [None]
        if isinstance(keywords.get("items"), list):
            keywords["prefixItems"] = keywords["items"]
            keywords["items"] = source.get("additionalItems")
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(keywords.get(flag), bool):
                keywords[flag] = keywords.pop(bound, None) if keywords[flag] else None
        if isinstance(dependencies := source.get("dependencies"), dict):
            for name, needed in dependencies.items():
                keyword = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
                if isinstance(earlier := keywords.get(keyword, {}), dict):
                    keywords[keyword] = earlier | {name: needed}
        if isinstance(keywords.get("required"), bool):  # Draft 3 says this on the property itself.
            del keywords["required"]
        if flagged := _flagged_required(keywords.get("properties")):
            listed = keywords.get("required")
            keywords["required"] = [*listed, *flagged] if isinstance(listed, list) else flagged
        return {keyword: value for keyword, value in keywords.items() if value is not None}

    def _keyword(self, holder: Json, keyword: str, value: Any, path: str) -> Any:
        """The keyword's clean value, or None if it constrains nothing."""
        if keyword in _SINGLE:
            return self._read(value, f"{path}/{keyword}")
        if keyword in _LISTS:
            place = f"{path}/{keyword if keyword in holder else 'items'}"
            items = enumerate(_of_type(value, list))
            return [self._read(item, f"{place}/{index}") for index, item in items] or None
        if keyword in _MAPS:
            clean_name = _pattern if keyword == "patternProperties" else str
            return {
                clean_name(name): self._read(item, child_path(f"{path}/{keyword}", name))
                for name, item in _of_type(value or {}, dict).items()
            } or None
        if keyword == "$ref":
            return self._reference(holder, _of_type(value, str))
        return _assertion(keyword, value)

    def _reference(self, holder: Json, reference: str) -> str:
        target = self._references.resolve(holder, reference)
        if target is None:
            raise _UnreadableError
        if target.path not in self._numbers:
            self._numbers[target.path] = len(self._targets)
            self._targets.append(target)
        return f"#/$defs/{self._numbers[target.path]}"


def schema_of(source: Any) -> Schema:
    """Callers send the same schemas again and again, so these are cached."""
    return _schema_of(msgspec.json.encode(source))


@lru_cache(maxsize=64)
def _schema_of(encoded: bytes) -> Schema:
    return Schema(msgspec.json.decode(encoded))


def _assertion(keyword: str, value: Any) -> Any:
    """The clean value of a keyword that holds no schema."""
    if keyword in _BOUNDS:
        return _number(value)
    if keyword in _COUNTS or keyword == "multipleOf":
        number = _number(value)
        is_count = keyword in _COUNTS
        if number < 0 or (number != int(number) if is_count else number == 0):
            raise _UnreadableError
        return min(int(number), 2**53) if is_count else number
    match keyword:
        case "type":
            return _types(value if isinstance(value, list) else [value])
        case "required":
            return _names(value or []) or None
        case "dependentRequired":
            return {name: _names(needed) for name, needed in _of_type(value, dict).items()} or None
        case "pattern":
            return _pattern(_of_type(value, str)) or None
        case "const":
            return value
        case _:
            return _of_type(value, _PLAIN[keyword]) or None


def _of_type(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise _UnreadableError
    return value


def _number(value: Any) -> int | float:
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            raise _UnreadableError from None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise _UnreadableError
    return value


def _names(value: Any) -> list[str]:
    names = [value] if isinstance(value, str) else _of_type(value, list)
    return list(dict.fromkeys(_of_type(name, str) for name in names))


def _types(names: list[Any]) -> list[str] | None:
    lowered = [str(name).lower() for name in names]
    if not lowered or "any" in lowered or "" in lowered:
        return None
    if not _TYPE_NAMES.keys() >= set(lowered):
        raise _UnreadableError
    return list(dict.fromkeys(_TYPE_NAMES[name] for name in lowered))


def _flagged_required(properties: Any) -> list[str]:
    if not isinstance(properties, dict):
        return []
    return [
        name
        for name, schema in properties.items()
        if isinstance(schema, dict) and schema.get("required") is True
    ]


def _or_null(clean: Json) -> Json:
    if not _APPLICATORS.isdisjoint(clean):
        return {"anyOf": [clean, {"type": ["null"]}]}
    for keyword, null in (("type", "null"), ("enum", None)):
        if keyword in clean and null not in clean[keyword]:
            clean[keyword] = [*clean[keyword], null]
    return clean


def _pattern(source: str) -> str:
    """JavaScript takes a stray brace, and the hyphen in `[\\w-.]`, as plain characters."""

    def escaped(piece: re.Match[str]) -> str:
        return f"{piece[0][:-1]}\\{piece[0][-1]}" if piece[1] or piece[2] else piece[0]

    pattern = _PATTERN_PIECE.sub(escaped, source)
    try:
        pattern_validator(pattern)
    except ValueError:
        raise _UnreadableError from None
    return pattern


@lru_cache(maxsize=256)
def pattern_validator(pattern: str) -> Draft202012Validator:
    return Draft202012Validator({"pattern": pattern})
