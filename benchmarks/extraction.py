"""What a schema does to real extraction: to the model's values, and through its descriptions.

FILE has labelled sentences, one JSON object a line: {"text", "spans": [{"type", "start", "end"}]}.
"""

import argparse
import json
import unicodedata
from itertools import product
from pathlib import Path

from benchmarks.harness import print_row
from lastword import Generator
from lastword.core.request import whole_object
from lastword.settings import DEFAULT_MODEL

NAMES = (
    "José Muñoz, Zoë Brontë, Łukasz Wałęsa, Søren Kjær, François Lefèvre, Nguyễn Thị Hằng, "
    "Gülşen Çelik, Jiří Dvořák, Þórunn Ólafsdóttir, João Conceição, Jürgen Weiß, Ольга Смирнова, "
    "Γιώργος Νικολάου, 王小明, 佐藤花子, 김민준, محمد الحسن, דוד כהן, प्रिया शर्मा, สมชาย ใจดี"
)
PLACES = "Kraków, São Paulo, Zürich, Reykjavík, İzmir, Malmö, Київ, Αθήνα, 北京, القاهرة"
FIELDS = {
    # For each label: a key that says what it holds, a terse key, and a description.
    "PERSON": ("person", "subject", "The name of a person"),
    "ORGANIZATION": ("organization", "party", "The name of a company or another organization"),
    "PHONE_NUMBER": ("phone", "contact", "A telephone number"),
    "CREDIT_CARD": ("credit_card", "number", "A credit card number"),
    "EMAIL_ADDRESS": ("email", "address", "An email address"),
    "DATE_TIME": ("date", "when", "A date or time"),
}
SENTENCES = 200


def closed(properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def user(text):
    return [{"role": "user", "content": text}]


def values(generator, prompts, **options):
    """What each reply holds: its first call's arguments, or else its answer, as an object."""
    results = generator.generate_many(prompts, temperature=0, max_tokens=200, **options)
    texts = (r.tool_calls[0].arguments if r.tool_calls else r.text for r in results)
    return [
        whole_object(text.strip().removeprefix("```json").removesuffix("```")) for text in texts
    ]


def same_values():
    """Records that are not ASCII, free and under a schema, on the default model."""
    schema = closed({"name": {"type": "string"}, "city": {"type": "string"}})
    tools = [{"type": "function", "function": {"name": "add_person", "parameters": schema}}]
    facts = [
        f"{name} lives in {city}." for name, city in product(NAMES.split(", "), PLACES.split(", "))
    ]
    form = '{"name": ..., "city": ...}'
    ways = {
        "Answers": (
            [user(f"Text: {fact}\nReply only with JSON in the form {form}") for fact in facts],
            {},
            {"structured_outputs": {"json": schema}},
        ),
        "Calls": (
            [user(f"Add this person: {fact}") for fact in facts],
            {"tools": tools},
            {"tools": tools, "tool_choice": "required"},
        ),
    }
    print_row(
        f"{len(facts)} records",
        "Valid when free",
        "The same when constrained",
        "With a control character",
        header=True,
    )
    with Generator() as generator:
        for name, (prompts, free_options, options) in ways.items():
            free, bound = (
                values(generator, prompts, **free_options),
                values(generator, prompts, **options),
            )
            valid = [
                (one, other)
                for one, other in zip(free, bound, strict=True)
                if one
                and one.keys() == {"name", "city"}
                and all(isinstance(v, str) for v in one.values())
            ]
            texts = ["".join(record.values()) for record in bound if record]
            controls = sum(any(unicodedata.category(c) == "Cc" for c in text) for text in texts)
            print_row(name, len(valid), sum(one == other for one, other in valid), controls)
            for one, other in valid:
                if one != other:
                    print(f"  free {one}, constrained {other}")


def accuracy(generator, rows, key_style):
    """The share of labelled values that are found, and of absent ones that are left empty."""
    advice = ", exactly as the text writes it. Null if the text has none."
    schema = closed(
        {
            names[key_style]: {"type": ["string", "null"], "description": names[2] + advice}
            for names in FIELDS.values()
        }
    )
    prompts = [user(f"Extract the details from this text.\n\n{row['text']}") for row in rows]
    present, absent = [], []
    for row, record in zip(
        rows, values(generator, prompts, structured_outputs={"json": schema}), strict=True
    ):
        for label, names in FIELDS.items():
            wanted = [
                row["text"][s["start"] : s["end"]] for s in row["spans"] if s["type"] == label
            ]
            found = record[names[key_style]] if record else "cut"
            (present if wanted else absent).append(found in (wanted or (None, "")))
    return " / ".join(f"{sum(each) / len(each):.0%}" for each in (present, absent))


def descriptions(path, models):
    rows = [
        json.loads(line)
        for line in path.read_text(encoding="utf-8-sig").split("\n")
        if line.strip()
    ]
    rows = [row for row in rows if any(span["type"] in FIELDS for span in row["spans"])][:SENTENCES]
    print_row("Found / rightly left empty", "Descriptions", "Clear keys", "Terse keys", header=True)
    for model, shown in product(models, (False, True)):
        with Generator(model, describe_schemas=shown) as generator:
            cells = [accuracy(generator, rows, key_style) for key_style in (0, 1)]
        print_row(model, "shown" if shown else "hidden", *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--model", action="append")
    arguments = parser.parse_args()
    same_values()
    if arguments.file:
        print()
        descriptions(
            arguments.file,
            arguments.model or [DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-1.7B-Instruct"],
        )
