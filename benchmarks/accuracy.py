"""Mean KL divergence from float32, for int8, int4 and any GGUF files of the same model."""

import argparse

import transformers

from benchmarks.harness import print_row
from tests.support import tiny

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("gguf", nargs="*")
    options = parser.parse_args()
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(tiny.PASSAGE)["input_ids"]
    expected = tiny.expected_logits(options.model, tokens)
    print_row(f"{options.model}, {len(tokens)} tokens", "Mean KL", header=True)
    runs = [(name, options.model, name) for name in ("int8", "int4")] + [
        (f, f, "int8") for f in options.gguf
    ]
    for name, source, precision in runs:
        print_row(
            name,
            f"{tiny.mean_kl(expected, tiny.our_logits(source, tokens, precision=precision)):.4f}",
        )
