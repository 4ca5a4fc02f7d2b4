"""What a `$ref` points to, within one document. Nothing is ever fetched."""

from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

_DATA_KEYWORDS = {"enum", "const", "default", "examples"}
_NAME_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_ROOT_URI = "schema://root/"


class Location(NamedTuple):
    value: Any
    path: str
    """A JSON Pointer into the caller's document."""


def child_path(path: str, step: str | int) -> str:
    return f"{path}/{str(step).replace('~', '~0').replace('/', '~1')}"


class References:
    def __init__(self, document: Any) -> None:
        self._root = Location(document, "")
        self._by_uri = {_ROOT_URI: self._root}
        self._by_name: dict[str, Location] = {}
        self._bases: dict[int, str] = {}
        self._index(self._root, _ROOT_URI)

    def resolve(self, holder: Any, reference: str) -> Location | None:
        """`holder` is the schema in which the reference stands."""
        uri, fragment = _join(self._bases.get(id(holder), _ROOT_URI), reference)
        if anchored := self._by_uri.get(f"{uri}#{fragment}"):
            return anchored
        resource = self._by_uri.get(uri)
        if resource and (found := _follow(resource, fragment)):
            return found
        is_remote = resource is None and ("/" in reference or ":" in reference)
        if is_remote:
            return None
        # A schema that was pasted into another still points to its old root, and some writers
        # confuse `$defs` with `definitions`, or give a bare name.
        name = unquote(reference.rpartition("/")[2])
        return (_follow(self._root, fragment) if fragment else None) or self._by_name.get(name)

    def _index(self, location: Location, base: str, parent_key: str = "") -> None:
        value, path = location
        if isinstance(value, list):
            for index, item in enumerate(value):
                self._index(Location(item, child_path(path, index)), base)
        if not isinstance(value, dict):
            return
        holds_names = parent_key in _NAME_MAPS
        if not holds_names:
            base = self._register(location, base)
        for key, item in value.items():
            if not isinstance(item, dict | list) or (key in _DATA_KEYWORDS and not holds_names):
                continue
            child = Location(item, child_path(path, key))
            if parent_key in ("$defs", "definitions"):
                self._by_name.setdefault(key, child)
            self._index(child, base, "" if holds_names else key)

    def _register(self, location: Location, base: str) -> str:
        """Note a schema's identifiers, and return the base URI of what it holds."""
        schema = location.value
        if isinstance(identifier := schema.get("$id", schema.get("id")), str):
            uri, anchor = _join(base, identifier)
            self._by_uri.setdefault(f"{uri}#{anchor}" if anchor else uri, location)
            base = base if anchor else uri
        for key in ("$anchor", "$dynamicAnchor"):
            if isinstance(schema.get(key), str):
                self._by_uri.setdefault(f"{base}#{schema[key]}", location)
        self._bases[id(schema)] = base
        return base


def _join(base: str, reference: str) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    try:
        return (urldefrag(urljoin(base, address)).url if address else base), fragment
    except ValueError:
        return address, fragment


def _follow(start: Location, pointer: str) -> Location | None:
    """Each step is tried as the standard escapes it, and then as it stands."""
    if pointer and not pointer.startswith("/"):
        return None
    value, path = start
    steps = pointer.split("/")[1:] if pointer != "/" else []
    for index, step in enumerate(steps):
        if isinstance(value, list) and step.isdecimal() and int(step[:9]) < len(value):
            value, path = value[int(step[:9])], child_path(path, step)
            continue
        if not isinstance(value, dict):
            return None
        decoded = unquote(step).replace("~1", "/").replace("~0", "~")
        key = decoded if decoded in value else step
        if key not in value:
            name = "/".join(steps[index:])  # A name whose slashes were not escaped.
            return Location(value[name], child_path(path, name)) if name in value else None
        value, path = value[key], child_path(path, key)
    return Location(value, path)
