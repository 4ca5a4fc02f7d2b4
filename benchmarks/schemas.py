"""How many real JSON Schemas the grammar and the validator get right, together.

FILE has a JSON object on each line: {"name", "schema", "tests": [{"valid", "data"}]}. A schema is
right if it compiles, every valid instance can be written, and every invalid one is stopped by the
grammar or reported as a violation. An instance is written with the default model's tokenizer, raw
and with escapes, and again with its optional keys shuffled. Required keys are put in order.
"""

import argparse
import json
import random
import time
from collections import Counter
from pathlib import Path
from statistics import median, quantiles

from lastword.checkpoints import open_checkpoint
from lastword.core.errors import RequestError
from lastword.core.markup import Markup
from lastword.core.request import Constraint, Request
from lastword.core.schemas.alternatives import (
    Alternatives,
    property_schemas,
    required_names,
    types_of,
)
from lastword.core.schemas.schema import schema_of
from lastword.core.schemas.validation import violations
from lastword.core.token_turn import Vocabulary
from lastword.engine.grammar.compiler import Grammars
from lastword.engine.grammar.guide import REFUEL_EVERY
from lastword.engine.loader import load_tokenizer
from lastword.settings import DEFAULT_MODEL


class Arranger:
    """Puts an instance's keys in an order that the documented rule allows."""

    def __init__(self, schema):
        self.schema = schema
        self.alternatives = Alternatives(schema)

    def arranged(self, value, schemas, rng=None):
        if not isinstance(value, dict | list):
            return value
        conjunction = self.fitting(value, schemas)
        if isinstance(value, list):
            return [
                self.arranged(item, item_schemas(conjunction, index), rng)
                for index, item in enumerate(value)
            ]
        keys = rng.sample(list(value), len(value)) if rng else list(value)
        return {
            key: self.arranged(value[key], property_schemas(conjunction, key), rng)
            for key in in_order(keys, conjunction)
        }

    def fitting(self, value, schemas):
        """The first alternative that the value satisfies, or else the first of its type."""
        kind = "object" if isinstance(value, dict) else "array"
        options = [each for each in self.alternatives.of(schemas) if kind in types_of(each)]
        if len(options) > 1:
            options = [each for each in options if self.satisfies(value, each)] or options
        return options[0] if options else ()

    def satisfies(self, value, conjunction):
        document = {"allOf": [{}, *conjunction], "$defs": self.schema.definitions}
        return not violations(schema_of(document), json.dumps(value))


def item_schemas(conjunction, index):
    return [
        [*s.get("prefixItems", ()), *[s.get("items", {})] * (index + 1)][index] for s in conjunction
    ]


def in_order(keys, conjunction):
    """Required keys swap places among themselves. Keys that are merely not forbidden go after them."""
    names = required_names(conjunction)
    declared = list(
        dict.fromkeys([*(n for s in conjunction for n in s.get("properties", ())), *names])
    )
    required = [name for name in declared if name in names and name in keys]
    remaining = iter(required)
    keys = [next(remaining) if key in required else key for key in keys]
    if not required or any(
        {"additionalProperties", "patternProperties"} & s.keys() for s in conjunction
    ):
        return keys
    end = keys.index(required[-1])
    early = [key for key in keys[:end] if key not in declared]
    return [key for key in keys if key not in early] + early


def spellings(value):
    escaped = json.dumps(value).replace("/", "\\/")
    return {json.dumps(value, ensure_ascii=False), escaped}


class Bench:
    def __init__(self):
        checkpoint = open_checkpoint(DEFAULT_MODEL)
        tokenizer = load_tokenizer(checkpoint, checkpoint.config["vocab_size"])
        eos = {tokenizer.added[tokenizer.named["eos_token"]]}
        self.grammars = Grammars(
            tokenizer, Vocabulary(tokenizer.pieces, eos, tokenizer.special), None
        )
        self.encode = self.grammars.llg_tokenizer().tokenize_str
        self.counts, self.seconds = Counter(), []

    def can_write(self, matcher, text):
        matcher, tokens = matcher.deep_copy(), self.encode(text)
        for count, token in enumerate(tokens, 1):
            if count % REFUEL_EVERY == 0:
                matcher.compute_bitmask()
            matcher.compute_ff_tokens()
            if not matcher.try_consume_tokens([token]):
                return False
        return matcher.is_accepting()

    def faults(self, row):
        """Yields what is wrong with one schema."""
        began = time.perf_counter()
        try:
            rules = self.grammars.rules(
                Request().with_generation(constraint=Constraint("json", row["schema"])), Markup()
            )
        except RequestError:
            yield "schemas refused"
            return
        self.seconds.append(time.perf_counter() - began)
        self.counts["schemas with an unenforced keyword"] += bool(rules.unenforced)
        schema = schema_of(row["schema"])
        arranger = Arranger(schema)
        for test in row["tests"]:
            orders = (
                arranger.arranged(test["data"], [schema.root], r) for r in (None, random.Random(0))
            )
            written = [self.can_write(rules.answer, text) for v in orders for text in spellings(v)]
            reported = bool(violations(schema, json.dumps(test["data"])))
            if test["valid"]:
                self.counts["valid instances"] += 1
                if not all(written):
                    yield "valid instances blocked"
                if reported:
                    yield "valid instances reported"
            elif not any(written):
                self.counts["invalid instances stopped"] += 1
            elif reported:
                self.counts["invalid instances reported"] += 1
            else:
                yield "silent violations"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    lines = parser.parse_args().file.read_text(encoding="utf-8-sig").split("\n")
    rows = [json.loads(line) for line in lines if line.strip()]
    bench, right = Bench(), 0
    faults = Counter(
        dict.fromkeys(["schemas refused", "valid instances blocked", "silent violations"], 0)
    )
    for number, row in enumerate(rows, 1):
        found = list(bench.faults(row))
        faults.update(found)
        right += not found
        if found:
            print(f"{row.get('name', number)}: {', '.join(dict.fromkeys(found))}")
    for name, count in (*bench.counts.items(), *faults.items()):
        print(f"{count:,} {name}")
    if len(times := [seconds * 1000 for seconds in bench.seconds]) > 1:
        p99 = quantiles(times, n=100, method="inclusive")[-1]
        print(f"Compiling takes {median(times):.0f} ms at the median, and {p99:.0f} at p99")
    print(f"{right} of {len(rows)} right")


if __name__ == "__main__":
    main()
