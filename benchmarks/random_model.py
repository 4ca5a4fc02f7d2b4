"""GGUF files of random weights in SmolLM3-3B's shape, with llama.cpp's mix of types for each name.

Speed does not depend on the values. With fewer layers, the vocabulary shrinks in proportion.
"""

import argparse
from pathlib import Path

import gguf
import numpy as np

from tests.support.blocks import Type, random_blocks

LAYERS, VOCABULARY, WIDTH, KV_WIDTH, MLP = 36, 128256, 2048, 512, 11008
MIXES = {"Q4_0": Type.Q4_0, "Q4_K_M": Type.Q4_K, "IQ4_XS": Type.IQ4_XS, "Q6_K": Type.Q6_K}
MATRICES = {
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KV_WIDTH, WIDTH),
    "attn_v": (KV_WIDTH, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_gate": (MLP, WIDTH),
    "ffn_up": (MLP, WIDTH),
    "ffn_down": (WIDTH, MLP),
}


def type_of(mix, name, layer, layers):
    is_early, is_late = layer < layers // 8, layer >= 7 * layers // 8
    is_favoured = is_early or is_late or (layer - layers // 8) % 3 == 2
    if mix == "Q4_K_M" and name in ("attn_v", "ffn_down") and is_favoured:
        return Type.Q6_K
    if mix == "IQ4_XS" and (name == "attn_v" or (name == "ffn_down" and is_early)):
        return Type.Q5_K
    return MIXES[mix]


def write(path, mix, layers):
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    vocabulary = VOCABULARY * layers // LAYERS // 32 * 32
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP)
    writer.add_head_count(WIDTH // 128)
    writer.add_head_count_kv(KV_WIDTH // 128)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_token_list([*special, *(chr(0x10000 + n) for n in range(len(special), vocabulary))])
    writer.add_token_scores([0.0] * vocabulary)
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * (vocabulary - len(special))])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)

    def add_matrix(name, kind, shape):
        writer.add_tensor(f"{name}.weight", random_blocks(kind, shape, rng), raw_dtype=kind)

    add_matrix("token_embd", Type.Q6_K, (vocabulary, WIDTH))
    norms = [f"blk.{layer}.{part}_norm" for layer in range(layers) for part in ("attn", "ffn")]
    for name in (*norms, "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for layer in range(layers):
        for name, shape in MATRICES.items():
            add_matrix(f"blk.{layer}.{name}", type_of(mix, name, layer, layers), shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=LAYERS)
    options = parser.parse_args()
    for mix in MIXES:
        write(options.folder / f"random-{options.layers}-{mix}.gguf", mix, options.layers)
