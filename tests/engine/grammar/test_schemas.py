"""What a schema's grammar allows, judged by Python's own `jsonschema`, `re` and `Decimal`."""

import json
import random
import re
from decimal import Decimal
from itertools import permutations, product

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lastword import RequestError
from lastword.core.schemas.schema import schema_of
from lastword.core.schemas.validation import violations
from lastword.engine.grammar.string_formats import FORMAT_PATTERNS
from tests.support import schemas
from tests.support.grammars import Grammar

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
CLOSED = {"type": "object", "additionalProperties": False}


@settings(max_examples=100)
@given(schemas.EXAMPLES, st.randoms(use_true_random=False))
def test_every_path_through_a_grammar_can_be_finished_and_is_valid(example, rng):
    grammar, rng = Grammar(example.schema), random.Random(rng.random())
    for text in filter(None, (grammar.wander(rng) for _ in range(3))):
        if not re.search(r"[eE][+-]?\d{3}|\d{16}", text):  # A float cannot tell these from a bound.
            assert not violations(schema_of(example.schema), text), text


@given(schemas.decimals(-8), schemas.decimals(-8), st.booleans(), st.booleans(), st.data())
def test_a_number_is_allowed_just_if_it_is_in_range(low, high, open_low, open_high, data):
    low, high = min(low, high), max(low, high) + (Decimal("0.001") if low == high else 0)
    grammar = Grammar(
        {
            "type": "number",
            "exclusiveMinimum" if open_low else "minimum": float(low),
            "exclusiveMaximum" if open_high else "maximum": float(high),
        }
    )
    near = [
        edge + step for edge in (low, high) for step in map(Decimal, ("0", "1e-9", "-1e-9", "1"))
    ]
    for number in (*near, low * 10, high / 10, Decimal(0), data.draw(schemas.decimals(-8))):
        text = data.draw(schemas.spelled_number(number + 0))
        inside = (
            low < number < high
            or (number == low and not open_low)
            or (number == high and not open_high)
        )
        assert grammar.allows(text) == inside, text


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"type": "number", "exclusiveMinimum": 0}, "3e-5 25E-05 1e300", "0 0.0 0e5 -1"),
        (
            INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1},
            f"{2**63 - 1} {-(2**63)} 1e6",
            f"{2**63} 1e19 1.5",
        ),
        (
            {"type": "number", "minimum": 5e-324, "maximum": 1.7976931348623157e308},
            "1.5 1e308 1e-320",
            "0 2e308",
        ),
        (INTEGER | {"minimum": 0.5, "maximum": 1e2}, "1 100 1e2", "0 101 5e-1"),
        ({"type": "number", "multipleOf": 0.01}, "19.99 5 1.500 2e-2 1.5e-1", "0.001 1e-3"),
        ({"type": "number", "multipleOf": 0.25, "maximum": 2}, "0.5 0.25 1 1.0 -2 2", "0.3 2.25"),
        ({"type": "number", "multipleOf": 15, "minimum": 1}, "15 45.0", "0 20"),
        ({"enum": [0.001, 1, 2.5]}, "0.001 1e-3 1.0 1 2.50", "2 0.01"),
        ({"enum": [1, 1000, True, "1"], "type": "integer"}, "1 1000 1e3", 'true "1" 10'),
        (
            {
                "$schema": "http://json-schema.org/draft-04/schema#",
                "minimum": 1,
                "exclusiveMinimum": True,
            },
            "1.5",
            "1",
        ),
    ],
)
def test_numbers_as_people_bound_them(schema, allowed, refused):
    grammar = Grammar(schema)
    assert [
        text for text in f"{allowed} {refused}".split() if grammar.allows(text)
    ] == allowed.split()


@pytest.mark.parametrize(
    "pattern",
    [
        *["a", "^a", "a$", "^a|b$", "^(a|b$)", "(^|b)a(b|$)", "^(^a|^b)$", "^$", "(^a)?b"],
        *[
            r"^[^\d]{2}$",
            r"^[\w-]+$",
            r"^\W\S$",
            "^a{2,}é?$",
            "^(?:ab|é){1,2}$",
            r"^[\u00e9-\u00ff]",
            "(?i)^A.É",
        ],
        *[
            "^(?=.*a)(?=.*1).{2,3}$",
            "^(?!ab)[ab]+$",
            "^a(?!b)",
            "^(?!^[ab]*$).+",
            "^a{$",
            r"^[\d-a]$",
        ],
    ],
)
def test_a_pattern_means_what_it_does_in_a_regex_engine(pattern):
    grammar = Grammar(STRING | {"pattern": pattern})
    python = re.compile(pattern.replace(r"\d-", r"\d\-"), 0 if "(?i)" in pattern else re.ASCII)
    for text in (
        "".join(letters) for size in range(4) for letters in product("ab1é-{", repeat=size)
    ):
        assert grammar.allows(json.dumps(text)) == bool(python.search(text)), text


@pytest.mark.parametrize("name", FORMAT_PATTERNS)
def test_what_a_format_allows_is_valid(name):
    schema, rng = STRING | {"format": name}, random.Random(0)
    grammar = Grammar(schema)
    texts = list(filter(None, (grammar.wander(rng) for _ in range(60))))
    assert len(texts) > 50
    assert [text for text in texts if violations(schema_of(schema), text)] == []


def test_an_escape_that_cannot_lead_to_a_valid_character_is_never_begun():
    grammar = Grammar(STRING | {"pattern": "^[é😀]$"})
    assert all(map(grammar.can_begin, ['"\\u00e', '"\\ud83d\\ud']))
    assert not any(map(grammar.can_begin, ['"\\n', '"\\u000', '"\\ud83c', '"\\ude00']))
    assert not Grammar(STRING).can_begin('"\\ud83d"')


def keyed(keys):
    return "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"


@pytest.mark.parametrize("others", [None, False, True])
@pytest.mark.parametrize(
    "counts",
    [{}, {"minProperties": 3}, {"maxProperties": 3}, {"minProperties": 4, "maxProperties": 4}],
)
@pytest.mark.parametrize("required", ["", "b", "db"])
def test_required_keys_keep_their_order_and_optional_ones_come_anywhere_once(
    others, counts, required
):
    schema = {
        "type": "object",
        "properties": dict.fromkeys("abcd", INTEGER),
        "required": [*required],
    }
    schema |= counts | ({} if others is None else {"additionalProperties": others})
    grammar, validator = Grammar(schema), jsonschema.Draft202012Validator(schema)
    for keys in ("".join(each) for size in range(6) for each in permutations("abcdx", size)):
        in_order = [key for key in keys if key in required] == sorted(required)
        waits = others or not set(keys.partition("x")[2]) & set(required)
        valid = validator.is_valid(dict.fromkeys(keys, 1))
        assert grammar.allows(keyed(keys)) == bool(valid and in_order and waits), keys
    assert not grammar.allows(keyed("abda"))
    assert not grammar.allows('{"a": 1, "b": 1, "d": 1, "\\u0061": 1}')


def test_hundreds_of_optional_keys_and_thousands_of_others_can_be_written():
    keys = [f"key{number}" for number in range(300)]
    assert Grammar(CLOSED | {"properties": dict.fromkeys(keys, INTEGER)}).allows(keyed(keys[::-1]))
    table = Grammar({"properties": {"a": {}}, "additionalProperties": INTEGER, "minProperties": 1})
    assert table.allows(keyed(range(3000)))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (INTEGER | {"nullable": True}, None, "a"),
        ({"enum": ["a"], "type": "string", "nullable": True}, None, "b"),
        ({"$ref": "#/$defs/A", "nullable": True, "$defs": {"A": INTEGER}}, None, "a"),
        (
            {"type": "OBJECT", "properties": {"a": {"type": "float"}, "b": "string"}},
            {"a": 1.5},
            {"b": 1},
        ),
        ({"type": "dict", "properties": [], "required": None, "enum": None}, {}, []),
        ({"properties": {"a": {"type": "any", "required": True}}}, {"a": 1}, {}),
        ({"items": [INTEGER], "additionalItems": False}, [1], [1, 1]),
        ({"$ref": "#/$defs/Page[Ü ser]", "$defs": {"Page[Ü ser]": INTEGER}}, 1, "a"),
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": INTEGER}}, 1, "a"),
        ({"$ref": "#/$defs/a/b", "$defs": {"a/b": INTEGER}}, 1, "a"),
        ({"$ref": "#/definitions/A", "$defs": {"A": INTEGER}}, 1, "a"),
        ({"items": {"$ref": "#/$defs/A", "$defs": {"A": INTEGER}}}, [1], ["a"]),
        (
            {
                "$id": "https://x.example/a",
                "items": {"$ref": "b#c"},
                "$defs": {"B": {"$id": "b", "$anchor": "c", **INTEGER}},
            },
            [1],
            ["a"],
        ),
        ({"properties": {"a": INTEGER, "b": {"$ref": "#/properties/a"}}}, {"b": 1}, {"b": "a"}),
        (
            {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "$ref": "#/definitions/A",
                "maximum": 1,
                "definitions": {"A": INTEGER},
            },
            5,
            "a",
        ),
        ({"const": {"a": [1, None], "b": "é"}}, {"b": "é", "a": [1, None]}, {"a": [1, None]}),
        (
            {
                "properties": {"a": False, "b": {"$ref": "#/$defs/L"}},
                "$defs": {
                    "L": CLOSED | {"properties": {"n": {"$ref": "#/$defs/L"}}, "required": ["n"]}
                },
            },
            {},
            {"a": 1},
        ),
        (
            CLOSED | {"patternProperties": {"^x-": INTEGER, "^y-": STRING}},
            {"y-é": "", "x-1": 1},
            {"x-1": ""},
        ),
        (
            {
                "oneOf": [
                    CLOSED | {"properties": {"k": {"const": k}}, "required": ["k"]} for k in "ab"
                ]
            },
            {"k": "b"},
            {"k": "c"},
        ),
    ],
)
def test_schemas_as_people_write_them(schema, good, bad):
    grammar, clean = Grammar(schema), schema_of(schema)
    assert grammar.allows(json.dumps(good)) and not violations(clean, json.dumps(good))
    assert not grammar.allows(json.dumps(bad)) and violations(clean, json.dumps(bad))


def chain(length):
    links = {str(n): {"properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(length)}
    return {"type": "object", "$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("schema", "keyword", "refusal"),
    [
        ({"properties": {"a/b": {"type": "thing"}}}, "type", "type at #/properties/a~1b"),
        ({"items": {"$ref": "http://127.0.0.1:9/a.json"}}, "$ref", "$ref at #/items"),
        ({"$ref": "#"}, "$ref", "$ref at #"),
        ({"anyOf": [{"pattern": r"(a)\1"}]}, "pattern", "pattern at #/anyOf/0"),
        ({"oneOf": [INTEGER, {"type": "number"}, {"type": "object"}]}, "oneOf", "oneOf at #"),
        (
            CLOSED
            | {"properties": {"n": INTEGER | {"minimum": 3, "maximum": 2}}, "required": ["n"]},
            "minimum",
            "at #/properties/n",
        ),
        (chain(3000), "$ref", "nest more than"),
    ],
)
def test_what_cannot_be_enforced_is_listed_or_if_strict_refused_with_its_path(
    schema, keyword, refusal
):
    grammar = Grammar(schema, strict=False)
    assert keyword in grammar.unenforced and grammar.allows('{"n": 1}')
    with pytest.raises(RequestError, match=re.escape(refusal)):
        Grammar(schema)
