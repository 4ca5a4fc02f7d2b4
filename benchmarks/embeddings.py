"""Embedding speed beside OpenVINO, and accuracy beside transformers in float32.

    python -m benchmarks.embeddings accuracy [MODEL...]
    python -m benchmarks.embeddings export FILE.xml [MODEL]     # These two need `pip install openvino`
    python -m benchmarks.embeddings speed FILE.xml [MODEL]

lastword's times are those of `Generator.embed`, with its tokenizing and pooling. OpenVINO's are of
the model alone, on texts that were tokenized and sorted by length beforehand, at its best batch size.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import print_row
from lastword import Generator
from lastword.checkpoints import open_checkpoint
from lastword.checkpoints.vocabulary import read_tokenizer

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "ibm-granite/granite-embedding-small-english-r2",
]
PAGES = sorted(Path(__file__).parents[1].glob("docs/*.md"))
PROSE = " ".join(
    line for page in PAGES for line in page.read_text().splitlines() if line[:1].isalpha()
)
ROUNDS = 5


def texts_of(characters, count):
    return [PROSE[at : at + characters] for at in range(0, 400 * count, 400)]


def reference(source):
    import torch
    import transformers

    return transformers.AutoModel.from_pretrained(source, dtype=torch.float32).eval()


def accuracy(*sources):
    import torch

    print_row("Model", "Mean cosine", "Lowest", header=True)
    texts = [*texts_of(40, 20), *texts_of(300, 20), *texts_of(800, 10)]
    for source in sources or MODELS:
        checkpoint, model = open_checkpoint(source), reference(source)
        tokenizer = read_tokenizer(checkpoint)
        tokenizer.no_padding()
        tokenizer.enable_truncation(256)
        with Generator(source) as generator:
            ours = torch.tensor(generator.embed(texts, truncate_prompt_tokens=256).vectors)
        takes_first = checkpoint.settings("1_Pooling/config.json").get("pooling_mode_cls_token")
        with torch.no_grad():
            states = [model(torch.tensor([tokenizer.encode(text).ids]))[0][0] for text in texts]
        theirs = torch.stack([each[0] if takes_first else each.mean(0) for each in states])
        cosines = torch.cosine_similarity(ours, theirs)
        print_row(source, f"{cosines.mean():.5f}", f"{cosines.min():.5f}")


def export(path, source=MODELS[0]):
    import openvino
    import torch

    ones = torch.ones(2, 8, dtype=torch.int64)
    example = {"input_ids": ones, "attention_mask": ones}
    converted = openvino.convert_model(reference(source), example_input=example)
    openvino.save_model(converted, path, compress_to_fp16=False)


def padded_batches(tokenizer, texts, size):
    rows = sorted((each.ids for each in tokenizer.encode_batch(texts)), key=len)
    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch])
        mask = np.arange(ids.shape[1]) < np.array([[len(row)] for row in batch])
        yield {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def speed(path, source=MODELS[0]):
    import openvino

    peer = openvino.Core().compile_model(path, "CPU").create_infer_request()
    tokenizer = read_tokenizer(open_checkpoint(source))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    work = [
        ("Queries of 40 characters, one at a time", texts_of(40, 50), [1]),
        ("The same, in one request", texts_of(40, 64), [64, 32]),
        ("Texts of 600 characters", texts_of(600, 16), [1, 4, 16]),
        ("Texts of 256 tokens", texts_of(1500, 8), [1, 4]),
    ]
    print_row("Tokens a second", "lastword", "OpenVINO", "Ratio", header=True)
    with Generator(source) as generator:
        for name, texts, sizes in work:
            requests = [[text] for text in texts] if sizes == [1] else [texts]
            contenders = [
                (lambda each: generator.embed(each, truncate_prompt_tokens=256), requests),
                *((peer.infer, list(padded_batches(tokenizer, texts, size))) for size in sizes),
            ]
            rounds = [[seconds_for(*each) for each in contenders] for _ in range(ROUNDS)]
            ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
            tokens, best = sum(map(len, tokenizer.encode_batch(texts))), min(theirs)
            print_row(name, f"{tokens / ours:,.0f}", f"{tokens / best:,.0f}", f"{best / ours:.2f}")


def seconds_for(call, arguments):
    time.sleep(0.02)  # The other contender's threads are still spinning.
    began = time.perf_counter()
    for each in arguments:
        call(each)
    return time.perf_counter() - began


if __name__ == "__main__":
    {"accuracy": accuracy, "export": export, "speed": speed}[sys.argv[1]](*sys.argv[2:])
