"""The torch runner beside transformers' `generate`: python -m benchmarks.torch_runner [MODEL]

With no model it needs CUDA and no download: it makes one of SmolLM3-3B's shape with random weights.
"""

import argparse
import random
import statistics
import tempfile
import time
from functools import partial

import tokenizers
import torch
import transformers

from benchmarks.harness import print_row
from lastword import Generator

TARGET = 2.0
SHAPE = {
    "max_position_embeddings": 65536,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6},
}
"""`SmolLM3Config`'s other defaults are the 3B model's."""


def save_random(folder):
    torch.manual_seed(0)
    config = transformers.SmolLM3Config(**SHAPE)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    words = {f"▁w{token}": token for token in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "▁w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.save(f"{folder}/tokenizer.json")
    return model.eval()


def prompts_of(streams, size):
    """New each time, so that no prefix is cached."""
    return [random.choices(range(40_000), k=size) for _ in range(streams)]


def ours(generator, prompts, out, **options):
    options = {"temperature": 0, "max_tokens": out, "ignore_eos": True} | options
    return sum(each.usage.completion_tokens for each in generator.generate_many(prompts, **options))


def theirs(model, prompts, out):
    ids = torch.tensor(prompts, device=model.device)
    made = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=out,
        eos_token_id=None,
        cache_implementation="static" if ids.is_cuda else None,  # Which also compiles the model.
    )
    return made[:, ids.shape[1] :].cpu().numel()


def rates(contenders, streams, size, out, rounds=5):
    """Median tokens a second, prefill included, after two rounds to warm up."""
    seen = [[] for _ in contenders]
    for _ in range(2 + rounds):
        for run, listed in zip(contenders, seen, strict=True):
            prompts, began = prompts_of(streams, size), time.perf_counter()
            listed.append(run(prompts, out) / (time.perf_counter() - began))
    return [statistics.median(listed[2:]) for listed in seen]


def compare_logits(generator, folder, model):
    """Logprobs of a reply made step by step in a batch, against one float32 pass over it."""
    prompts = prompts_of(8, 600)
    made = generator.generate_many(prompts, max_tokens=128, ignore_eos=True, logprobs=0)[0]
    ids = torch.tensor([prompts[0] + made.token_ids], device="cuda")
    exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).cuda()
    with torch.no_grad():
        expected, rounded = (
            each(ids).logits[0, 599:-1].float().log_softmax(-1).gather(1, ids[0, 600:, None])[:, 0]
            for each in (exact, model)
        )
    actual = torch.tensor([entry.logprob for entry in made.logprobs], device="cuda")
    print_row("Logprob error against float32", "Mean", "Largest", header=True)
    for name, values in (("lastword", actual), ("transformers, bf16", rounded)):
        errors = (values - expected).abs()
        print_row(name, f"{errors.mean():.4f}", f"{errors.max():.4f}")


def on_cuda():
    print(torch.cuda.get_device_name(), torch.__version__, transformers.__version__)
    with tempfile.TemporaryDirectory() as folder:
        model, began = save_random(folder), time.perf_counter()
        # Random weights repeat themselves, which would flatter speculation.
        with Generator(folder, speculation=False, kv_cache_mib=16384) as generator:
            print(f"lastword started in {time.perf_counter() - began:.0f} s")
            compare_logits(generator, folder, model)
            run = partial(ours, generator)
            print(f"The target for the first two rows is {TARGET}.")
            compare(run, model, [(1, 256, 128), (32, 256, 128)])
            sampled = partial(run, temperature=0.6, top_k=50, top_p=0.95)
            for name, each, *work in (
                ("sampled, ", sampled, 1, 256, 128),
                ("sampled, ", sampled, 32, 256, 128),
                ("", run, 64, 1000, 100),
                ("", run, 1, 16000, 128),
            ):
                (own,) = rates([each], *work, rounds=3)
                print_row(name + "{} x {} in, {} out".format(*work), f"{own:.0f}", "", "")


def on_cpu(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with Generator(source, device="cpu", speculation=False) as generator:
        compare(partial(ours, generator), model, [(1, 64, 32), (16, 64, 32), (1, 900, 32)], 3)


def compare(run, model, works, rounds=5):
    print_row("Tokens a second", "lastword", "generate", "Ratio", header=True)
    for work in works:
        own, peer = rates([run, partial(theirs, model)], *work, rounds)
        print_row(
            "{} x {} in, {} out".format(*work), f"{own:.0f}", f"{peer:.0f}", f"{own / peer:.2f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="compare on this model, on the CPU")
    random.seed(0)
    on_cpu(source) if (source := parser.parse_args().model) else on_cuda()
