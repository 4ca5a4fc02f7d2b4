"""What a JSON Schema says of a value, for formats that write values without quotes."""

from typing import Any

from lastword.core.events import Json


def type_of(value: Any) -> str:
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


def property_schema(schema: Json, key: str) -> Any:
    properties = schema.get("properties")
    return properties.get(key) if isinstance(properties, dict) else None


def alternatives(schema: Any, root: Json) -> list[Json]:
    """The schemas that a value may follow, with references and unions opened."""
    found, seen, pending = [], set(), [schema]
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        union = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if isinstance(reference := schema.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)
        elif isinstance(union, list):
            pending += reversed(union)
        else:
            found.append(schema)
    return found


def listed_values(option: Json) -> list[Any]:
    listed = [option["const"]] if "const" in option else option.get("enum")
    return listed if isinstance(listed, list) else []


def value_types(schema: Any, root: Json) -> set[str]:
    """The JSON types that a schema names. Empty if it names none."""
    types: set[str] = set()
    for option in alternatives(schema, root):
        named = option.get("type", [])
        types.update(map(str, named if isinstance(named, list) else [named]))
        types.update(map(type_of, listed_values(option)))
    return types
