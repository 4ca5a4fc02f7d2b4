"""Loop detection on real replies, and on ordinary files played as replies.

`record` generates greedy replies with detection off, so `replay` knows how each would have ended.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path
from statistics import median

from tokenizers import Tokenizer

from benchmarks.harness import print_row
from benchmarks.loop_prompts import PROMPTS
from lastword import Generator
from lastword.core.markup import Markup
from lastword.core.request import Input, Message, Request
from lastword.core.turn import Turn

LIMIT, TARGET = 4000, 2500
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": PROMPTS,
    "ibm-granite/granite-4.0-350m": PROMPTS[:20] + PROMPTS[120:130],
    "HuggingFaceTB/SmolLM2-360M-Instruct": PROMPTS[20:40] + PROMPTS[130:],
}
SUFFIXES = (".py", ".c", ".h", ".cpp", ".js", ".json", ".csv", ".md")


def record(path):
    options = {"max_tokens": LIMIT, "temperature": 0, "repetition_detection": False}
    with path.open("w") as file:
        for model, prompts in MODELS.items():
            with Generator(model) as generator:
                asked = [[{"role": "user", "content": prompt}] for prompt in prompts]
                results = generator.generate_many(asked, **options)
            for prompt, result in zip(prompts, results, strict=True):
                reply = {"text": result.text, "ids": result.token_ids, "cause": result.ending.cause}
                print(json.dumps({"model": model, "prompt": prompt, **reply}), file=file)


def cut_at(text, prompt=""):
    """The characters after which a reply ends as a loop, or None."""
    request = Request(Input(messages=(Message("user", (prompt,)),)))
    turn = Turn(0, request, Markup(), [])
    turn.write(text)
    return turn.written if turn.ended else None


def replay(path):
    replies = [json.loads(line) for line in path.read_text().splitlines()]
    columns = ("Replies", "Finished", "Of those, cut", "Ran to the limit", f"Ended by {TARGET:,}")
    print_row("Model", *columns, "Median tokens", header=True)
    missed = []
    for model in MODELS:
        tokenizer, counts, ends = Tokenizer.from_pretrained(model), Counter(), []
        for reply in (each for each in replies if each["model"] == model):
            is_finished = reply["cause"] == "end_of_turn"
            at = cut_at(reply["text"], reply["prompt"])
            tokens = LIMIT if at is None else len(tokenizer.encode(reply["text"][:at]))
            counts[is_finished] += 1
            if is_finished:
                counts["wrongly"] += at is not None
            elif tokens <= TARGET:
                ends.append(tokens)
            else:
                missed.append((tokens, reply))
        cells = (
            counts[True],
            counts["wrongly"],
            counts[False],
            len(ends),
            round(median(ends or [0])),
        )
        print_row(model, counts[True] + counts[False], *cells)
    for tokens, reply in missed:
        print(f"\nRan to {tokens:,} tokens: {reply['prompt']}\n{reply['text'][-600:]!r}")


def files(folders):
    sizes, counts, alarms, seconds = Counter(), Counter(), 0, 0.0
    paths = (path for folder in folders for path in sorted(folder.rglob("*")))
    for path in (path for path in paths if path.suffix in SUFFIXES and path.is_file()):
        text = path.read_text(errors="replace")
        sizes[path.suffix] += len(text)
        counts[path.suffix] += 1
        began = time.process_time()
        at = cut_at(text)
        seconds += time.process_time() - began
        if at is not None:
            alarms += 1
            print(f"{path}, at {at:,}: {text[at - 200 : at]!r}")
    for suffix, size in sizes.most_common():
        print(f"{suffix}: {counts[suffix]:,} files, {size / 1e6:.1f} million characters")
    print(f"{alarms} alarms in {counts.total():,} files, in {seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["record", "replay", "files"])
    parser.add_argument("paths", type=Path, nargs="+", help="a JSON Lines file; for files, folders")
    options = parser.parse_args()
    if options.command == "files":
        files(options.paths)
    else:
        (record if options.command == "record" else replay)(options.paths[0])


if __name__ == "__main__":
    main()
