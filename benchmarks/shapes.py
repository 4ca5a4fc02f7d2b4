"""Write a Q8_0 GGUF file of random weights, in the shape of a real small hybrid."""

import argparse

import gguf
import numpy as np

from tests.support.vocabulary import add_vocabulary


def _attention(width, heads, kv_heads, size, queries=1):
    return {
        "attn_q": (queries * heads * size, width),
        "attn_k": (kv_heads * size, width),
        "attn_v": (kv_heads * size, width),
        "attn_output": (width, heads * size),
        "attn_q_norm": (size,),
        "attn_k_norm": (size,),
    }


def _mlp(width, size):
    return {"ffn_gate": (size, width), "ffn_up": (size, width), "ffn_down": (width, size)}


def _norms(width, *names):
    return dict.fromkeys(names, (width,))


def qwen_3_5():
    """Qwen3.5-0.8B."""
    fields = {
        "feed_forward_length": 3584,
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 16,
        "ssm.inner_size": 2048,
        "full_attention_interval": 4,
    }
    delta_net = {
        "attn_qkv": (6144, 1024),
        "attn_gate": (2048, 1024),
        "ssm_alpha": (16, 1024),
        "ssm_beta": (16, 1024),
        "ssm_conv1d": (6144, 4),
        "ssm_a": (16,),
        "ssm_dt.bias": (16,),
        "ssm_norm": (128,),
        "ssm_out": (1024, 2048),
    }
    rest = _mlp(1024, 3584) | _norms(1024, "attn_norm", "post_attention_norm")
    layers = [delta_net | rest] * 3 + [_attention(1024, 8, 2, 256, queries=2) | rest]
    return "qwen35", fields, {"token_embd": (248320, 1024), "output_norm": (1024,)}, layers * 6


def lfm_2():
    """LFM2-350M."""
    attends = [layer in (2, 5, 8, 10, 12, 14) for layer in range(16)]
    fields = {
        "feed_forward_length": 4608,
        "attention.head_count": 16,
        "attention.head_count_kv": [8 if each else 0 for each in attends],
        "shortconv.l_cache": 3,
    }
    convolution = {
        "shortconv.in_proj": (3072, 1024),
        "shortconv.conv": (1024, 3),
        "shortconv.out_proj": (1024, 1024),
    }
    rest = _mlp(1024, 4608) | _norms(1024, "attn_norm", "ffn_norm")
    layers = [(_attention(1024, 16, 8, 64) if each else convolution) | rest for each in attends]
    return "lfm2", fields, {"token_embd": (65536, 1024), "token_embd_norm": (1024,)}, layers


def gemma_4():
    """Gemma 4 E2B."""
    slides, sizes = [layer % 5 < 4 for layer in range(35)], [6144] * 15 + [12288] * 20
    fields = {
        "feed_forward_length": sizes,
        "attention.head_count": 8,
        "attention.head_count_kv": 1,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": 20,
        "embedding_length_per_layer_input": 256,
        "final_logit_softcapping": 30.0,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        fields |= {key: 512, f"{key}_swa": 256}
    top = {
        "token_embd": (262144, 1536),
        "output_norm": (1536,),
        "per_layer_token_embd": (262144, 35 * 256),
        "per_layer_model_proj": (35 * 256, 1536),
        "per_layer_proj_norm": (256,),
        "rope_freqs": (256,),
    }
    rest = _norms(
        1536, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"
    )
    rest |= {"inp_gate": (256, 1536), "proj": (1536, 256), "layer_output_scale": (1,)}
    layers = [
        _attention(1536, 8, 1, 256 if each else 512) | _mlp(1536, size) | rest
        for each, size in zip(slides, sizes, strict=True)
    ]
    return "gemma4", fields, top, layers


SHAPES = {"qwen3.5-0.8b": qwen_3_5, "lfm2-350m": lfm_2, "gemma4-e2b": gemma_4}


def write(path, architecture, fields, tensors, layers):
    writer, (vocabulary, width) = gguf.GGUFWriter(path, architecture), tensors["token_embd"]
    common = {"block_count": len(layers), "embedding_length": width, "context_length": 32768}
    common |= {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (common | fields).items():
        adders[type(value)](f"{architecture}.{key}", value)
    add_vocabulary(writer, vocabulary)
    for index, layer in enumerate(layers):
        tensors |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quants.quantize(rng.normal(0, 0.02, (100_003, 32)).astype(np.float32), kind)
    largest = max(np.prod(shape) for shape in tensors.values())
    blocks = np.resize(blocks, (largest // 32, blocks.shape[1]))
    for name, shape in tensors.items():
        name += "" if name.endswith(("ssm_a", ".bias")) else ".weight"
        if len(shape) == 2 and shape[1] % 32 == 0:
            data = blocks[: shape[0] * shape[1] // 32].reshape(shape[0], -1)
            writer.add_tensor(name, data, raw_dtype=kind)
        else:
            writer.add_tensor(name, np.full(shape, -0.1 if "ssm_a" in name else 1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("file")
    options = parser.parse_args()
    write(options.file, *SHAPES[options.shape]())
