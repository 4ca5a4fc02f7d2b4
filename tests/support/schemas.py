"""Generated schemas, each with a valid value written in any of JSON's spellings."""

import json
from decimal import Decimal
from typing import NamedTuple

from hypothesis import strategies as st

LETTERS = st.sampled_from('abZ09 _/<&"\\\n\x01\x7féłЖ北\u2028😀𝄞')
TEXTS = st.text(LETTERS, max_size=6)
KEYS = st.text(st.sampled_from("abc_/é北😀"), min_size=1, max_size=4)
PATTERNS = {
    r"^[\p{L} ]+$": ["José Ł", "北京", "𝒜b"],
    r"^\w+/\d{2}$": ["a_b/12"],
    r"é|😀": ["café!", "a😀"],
    r"^(?=.*\d)(?!.*__)[^ ]{3,8}$": ["é1_/", "😀😀7"],
    r"^[^a]*$": ["", '"\\\n', "Ж"],
}
FORMATS = {
    "uri": ["https://example.org/a/b?c=1&d=%20#e", "urn:x:y"],
    "email": ["o'neil+x@example.org"],
    "date-time": ["2024-02-29T23:59:01.5+01:00"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
}


class Example(NamedTuple):
    schema: dict
    text: str


def _escape(character, upper):
    digits = character.encode("utf-16-be").hex()
    digits = digits.upper() if upper else digits
    return "".join(f"\\u{digits[at : at + 4]}" for at in range(0, len(digits), 4))


@st.composite
def written(draw, text, *, listed=False):
    """A key or an enum's plain ASCII is forced, and a script could not follow another spelling."""
    pieces = []
    for character in text:
        ways = [json.dumps(character, ensure_ascii=False)[1:-1]]
        if not (listed and character in "abcZ09 _"):
            ways += [_escape(character, False), _escape(character, True)]
        pieces.append(draw(st.sampled_from([*ways, "\\/"] if character == "/" else ways)))
    return f'"{"".join(pieces)}"'


@st.composite
def strings(draw):
    kind = draw(st.sampled_from(["plain", "length", "pattern", "format", "enum"]))
    schema, text = {"type": "string"}, draw(TEXTS)
    if kind in ("pattern", "format"):
        table = PATTERNS if kind == "pattern" else FORMATS
        schema[kind] = draw(st.sampled_from(list(table)))
        text = draw(st.sampled_from(table[schema[kind]]))
    if kind == "enum":
        schema["enum"] = list({text: None, **dict.fromkeys(draw(st.lists(TEXTS, max_size=3)))})
    if kind == "length" or draw(st.booleans()):
        schema |= {"minLength": len(text), "maxLength": len(text) + draw(st.integers(0, 1))}
    return Example(schema, draw(written(text, listed=kind == "enum")))


@st.composite
def spelled_number(draw, number, *, integer=False):
    if draw(st.booleans()):
        return f"{number:f}"
    zeros = len(str(abs(int(number)))) - len(str(abs(int(number))).rstrip("0")) if number else 0
    spare = st.integers(0, zeros) if integer else st.integers(-3, 3).map(number.adjusted().__add__)
    exponent = draw(spare)
    mantissa = number.scaleb(-exponent)
    sign = "-" if exponent < 0 else draw(st.sampled_from(["", "+"]))
    digits = str(abs(exponent)).zfill(draw(st.integers(1, 2)))
    return f"{int(mantissa) if integer else f'{mantissa:f}'}{draw(st.sampled_from('eE'))}{sign}{digits}"


def decimals(least_exponent):
    parts = st.tuples(st.integers(-120, 120), st.integers(least_exponent, 4))
    return parts.map(lambda pair: Decimal(pair[0]).scaleb(pair[1]) + 0)


@st.composite
def numbers(draw):
    integer = draw(st.booleans())
    number, *bounds = (draw(decimals(0 if integer and not index else -8)) for index in range(3))
    schema = {"type": "integer" if integer else "number"}
    for bound in bounds:
        if bound == number:
            schema[draw(st.sampled_from(["minimum", "maximum"]))] = float(bound)
        else:
            side = "Minimum" if bound < number else "Maximum"
            schema[draw(st.sampled_from([side.lower(), f"exclusive{side}"]))] = float(bound)
    return Example(schema, draw(spelled_number(number, integer=integer)))


@st.composite
def arrays(draw, items):
    examples = draw(st.lists(items, max_size=3))
    schemas = [example.schema for example in examples]
    as_tuple = draw(st.booleans())
    schema = {"prefixItems": schemas} if as_tuple else {"items": {"anyOf": schemas}}
    schema = {"type": "array", "maxItems": 3, **(schema if schemas else {})}
    return Example(schema, f"[{', '.join(example.text for example in examples)}]")


@st.composite
def objects(draw, values):
    members = draw(st.dictionaries(KEYS, values, max_size=4))
    required = [key for key in members if draw(st.booleans())]
    present = [key for key in members if key in required or draw(st.integers(0, 3))]
    in_order = iter(required)
    keys = [next(in_order) if key in required else key for key in draw(st.permutations(present))]
    schema = {
        "type": "object",
        "properties": {key: example.schema for key, example in members.items()},
        "required": required,
    }
    texts = [f"{draw(written(key, listed=True))}: {members[key].text}" for key in keys]
    others = draw(st.sampled_from([None, False, True]))
    if others is not None:
        schema["additionalProperties"] = others
    if others is not False and draw(st.booleans()):
        at = draw(st.integers(0, len(texts))) if others else len(texts)
        texts.insert(at, f"{draw(written('zé/'))}: [1e3, {{}}]")
    return Example(schema, f"{{{', '.join(texts)}}}")


_NULLS = st.just(Example({"type": "integer", "nullable": True}, "null"))
EXAMPLES = st.recursive(
    strings() | numbers() | _NULLS, lambda inner: arrays(inner) | objects(inner), max_leaves=6
)
