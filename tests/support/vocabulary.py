"""A stand-in vocabulary for GGUF files of random models: bytes, and unused tokens."""


def add_vocabulary(writer, size):
    unused = size - 260
    writer.add_tokenizer_model("llama")
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    writer.add_token_list(pieces + [f"unused{n}" for n in range(unused)])
    writer.add_token_scores([0.0] * size)
    writer.add_token_types([2, 3, 3, *[6] * 256, 1, *[5] * unused])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
