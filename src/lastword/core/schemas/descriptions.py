"""A schema's `description`s, as a note for the model. A grammar cannot carry them."""

from collections.abc import Iterator

from lastword.core.schemas.schema import Schema, Subschema


def described_fields(schema: Schema) -> dict[str, str]:
    """Each description, by a path such as `pets[].name`. The whole answer has the empty path."""
    fields: dict[str, str] = {}
    seen: set[int] = set()
    pending: list[tuple[str, Subschema]] = [("", schema.root)]
    while pending:
        path, subschema = pending.pop()
        if subschema is False or id(subschema) in seen:
            continue
        seen.add(id(subschema))
        if description := schema.description_of(subschema):
            fields.setdefault(path, description)
        pending += reversed(list(_children(schema, path, subschema)))
    return fields


def _children(schema: Schema, path: str, parent: Subschema) -> Iterator[tuple[str, Subschema]]:
    for keyword, value in (parent or {}).items():
        match keyword:
            case "$ref":
                yield path, schema.target(value)
            case "allOf" | "anyOf" | "oneOf":
                yield from ((path, child) for child in value)
            case "properties":
                yield from ((_key(path, name), child) for name, child in value.items())
            case "additionalProperties":
                yield _key(path, "*"), value
            case "items":
                yield f"{path}[]", value
            case "prefixItems":
                yield from ((f"{path}[{index}]", child) for index, child in enumerate(value))


def _key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
