"""A GGUF file's tokenizer, chat template and defaults, as the files that Hugging Face would have."""

from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from lastword.checkpoints.checkpoint import TOOL_TEMPLATE
from lastword.checkpoints.gguf_pre_tokenizers import PRE_TOKENIZERS
from lastword.core.errors import ModelError
from lastword.core.events import Json

_END_TOKENS = {
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<end_of_utterance>"),
    *("<|end|>", "<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<|eot|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>"),
}
"""A file may name only one end token, where the model's generation config lists several."""
_TURNS_OF_MESSAGES = {"<|return|>", "<|flush|>"}
"""Where one of these ends a turn, `<|end|>` only ends one of its messages."""
_KEEP_SPACES_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def translate(metadata: Json) -> Json:
    """Each file's contents, by its name."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    model = fields.get("model")
    builders = {"gpt2": _byte_level, "llama": _sentence_piece, "gemma4": _by_characters}
    if model not in builders or "tokens" not in fields:
        known = ", ".join(builders)
        raise ModelError(f"the GGUF tokenizer model {model!r} is not supported; these are: {known}")
    tokens: list[str] = fields["tokens"]
    types = fields.get("token_type") or [TokenType.NORMAL] * len(tokens)
    vocabulary = {
        token: index for index, token in enumerate(tokens) if types[index] != TokenType.UNUSED
    }
    tokenizer = builders[model](fields, vocabulary)
    is_phi3 = model == "llama" and metadata.get("general.architecture") in ("phi3", "phimoe")
    tokenizer.add_tokens(_added_tokens(vocabulary, types, strips=is_phi3))
    ids = {
        name: fields[f"{name}_token_id"]
        for name in ("bos", "eos", "eot", "eom")
        if f"{name}_token_id" in fields
    }
    adds_bos_by_default = model != "gpt2" or PRE_TOKENIZERS[_pre_name(fields)].adds_bos
    # Early files of Gemma 4 say that it adds none, wrongly.
    if "bos" in ids and (model == "gemma4" or fields.get("add_bos_token", adds_bos_by_default)):
        tokenizer.post_processor = processors.TemplateProcessing(
            "bos $A", special_tokens=[("bos", ids["bos"])]
        )
    sampling = {ours: metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
    return {
        "tokenizer.json": tokenizer.to_str(),
        "chat_template.jinja": metadata.get("tokenizer.chat_template"),
        TOOL_TEMPLATE: metadata.get("tokenizer.chat_template.tool_use"),
        "tokenizer_config.json": {f"{name}_token": tokens[index] for name, index in ids.items()},
        "generation_config.json": {"eos_token_id": _end_ids(ids, vocabulary, types), **sampling},
    }


def _added_tokens(vocabulary: dict[str, int], types: list[int], *, strips: bool) -> list[Any]:
    """The tokens that are matched whole, before text is split into words.

    With `strips` they take the whitespace after them, as Phi-3's do, though no file says so.
    """
    added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    return [
        AddedToken(
            token,
            special=types[index] != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=strips and token not in _KEEP_SPACES_IN_PHI3,
        )
        for token, index in vocabulary.items()
        if types[index] in added or (strips and token == "</s>")
    ]


def _end_ids(named: dict[str, int], vocabulary: dict[str, int], types: list[int]) -> list[int]:
    whole = (TokenType.CONTROL, TokenType.USER_DEFINED)
    usual = {vocabulary[token] for token in _END_TOKENS & vocabulary.keys()}
    ends = {index for index in usual if types[index] in whole}
    ends |= {index for name, index in named.items() if name != "bos"}
    if _TURNS_OF_MESSAGES & vocabulary.keys():
        ends -= {vocabulary.get("<|end|>")}
    return sorted(ends)


def _pre_name(fields: Json) -> str:
    return str(fields.get("pre") or "default")


def _merges(fields: Json) -> list[tuple[str, str]]:
    """A merge's first token may itself start with a space."""
    cuts = ((merge, merge.index(" ", 1)) for merge in fields.get("merges", ()))
    return [(merge[:at], merge[at + 1 :]) for merge, at in cuts]


def _byte_level(fields: Json, vocabulary: dict[str, int]) -> Any:
    if not (pre := PRE_TOKENIZERS.get(name := _pre_name(fields))):
        known = ", ".join(PRE_TOKENIZERS)
        raise ModelError(f"the GGUF pre-tokenizer {name!r} is not supported; these are: {known}")
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(fields), ignore_merges=pre.whole_words))
    stages: list[Any] = [pre_tokenizers.Split(Regex(each), "isolated") for each in pre.patterns]
    stages.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    if pre.nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(stages)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _by_characters(fields: Json, vocabulary: dict[str, int]) -> Any:
    """BPE over characters, with SentencePiece's spelling of spaces and bytes."""
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(fields), byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    return tokenizer


def _sentence_piece(fields: Json, vocabulary: dict[str, int]) -> Any:
    """SentencePiece joins the pair whose result scores best, so every split of a piece is a merge."""
    scores = fields.get("scores") or [0] * len(fields["tokens"])
    merges = sorted(
        (-scores[index], vocabulary[piece[:at]], vocabulary[piece[at:]])
        for piece, index in vocabulary.items()
        for at in range(1, len(piece))
        if piece[:at] in vocabulary and piece[at:] in vocabulary
    )
    pairs = [(fields["tokens"][left], fields["tokens"][right]) for _, left, right in merges]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, byte_fallback=True))
    prefix = [normalizers.Prepend("▁")] if fields.get("add_space_prefix", True) else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    return tokenizer
