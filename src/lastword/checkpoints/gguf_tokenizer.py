"""A GGUF file's tokenizer, chat template and defaults, as the files that Hugging Face would have."""

from typing import Any, NamedTuple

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

from lastword.core.errors import ModelError
from lastword.core.events import Json

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _plain_words(digits: str) -> str:
    return (
        rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


def _cased_words(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    """A file names its pre-tokenizer, and does not describe it."""

    pattern: str | None = None
    """None is GPT-2's."""
    single_digits: bool = False
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges say."""
    composed: bool = False


_SPLITTINGS = {
    "gpt-2": _Splitting(),
    **dict.fromkeys(["smollm", "refact", "starcoder"], _Splitting(single_digits=True)),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "smaug-bpe"], _Splitting(_plain_words("{1,3}"), whole_words=True)
    ),
    "dbrx": _Splitting(_plain_words("{1,3}")),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting(_plain_words(""), composed=True)),
    "tekken": _Splitting(_cased_words("", ""), whole_words=True),
    "gpt-4o": _Splitting(_cased_words("{1,3}", f"{_CONTRACTION}?")),
}
_END_TOKENS = (
    "<end_of_turn>",
    "<|end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|endoftext|>",
)
"""A file may name only one end token, where the model's generation config lists several."""
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def translate(metadata: Json) -> Json:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if (kind := own.get("model")) not in ("gpt2", "llama") or "tokens" not in own:
        raise ModelError(f"the GGUF tokenizer model {kind!r} is not supported; gpt2 and llama are")
    tokens: list[str] = own["tokens"]
    types = own.get("token_type") or [TokenType.NORMAL] * len(tokens)
    vocabulary = {
        token: index for index, token in enumerate(tokens) if types[index] != TokenType.UNUSED
    }
    tokenizer = (_byte_level if kind == "gpt2" else _sentence_piece)(own, vocabulary)
    added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=types[index] != TokenType.USER_DEFINED, normalized=False)
            for token, index in vocabulary.items()
            if types[index] in added
        ]
    )
    ids = {
        name: own[f"{name}_token_id"]
        for name in ("bos", "eos", "eot", "eom")
        if f"{name}_token_id" in own
    }
    if "bos" in ids and own.get("add_bos_token", kind == "llama" or own.get("pre") == "llama-bpe"):
        tokenizer.post_processor = processors.TemplateProcessing(
            "bos $A", special_tokens=[("bos", ids["bos"])]
        )
    ends = [ids[name] for name in ids.keys() - {"bos"}]
    ends += [
        vocabulary[t]
        for t in _END_TOKENS
        if t in vocabulary and types[vocabulary[t]] == TokenType.CONTROL
    ]
    sampling = {ours: metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
    return {
        "tokenizer.json": tokenizer.to_str(),
        "chat_template.jinja": metadata.get("tokenizer.chat_template"),
        "tokenizer_config.json": {f"{name}_token": tokens[index] for name, index in ids.items()},
        "generation_config.json": {"eos_token_id": sorted(ends), **sampling},
    }


def _byte_level(own: Json, vocabulary: dict[str, int]) -> Any:
    if not (splitting := _SPLITTINGS.get(own.get("pre", ""))):
        known = ", ".join(_SPLITTINGS)
        raise ModelError(
            f"the GGUF pre-tokenizer {own.get('pre')!r} is not supported; these are: {known}"
        )
    merges = [tuple(merge.split(" ")) for merge in own.get("merges", ())]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    stages: list[Any] = [
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern)
    ]
    if splitting.pattern:
        stages.insert(0, pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    if splitting.single_digits:
        stages.insert(0, pre_tokenizers.Digits(individual_digits=True))
    if splitting.composed:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence(stages),
        decoders.ByteLevel(),
    )
    return tokenizer


def _sentence_piece(own: Json, vocabulary: dict[str, int]) -> Any:
    """SentencePiece joins the pair whose result scores best, so every split of a piece is a merge."""
    scores = own.get("scores") or [0] * len(own["tokens"])
    merges = sorted(
        (-scores[index], vocabulary[piece[:at]], vocabulary[piece[at:]])
        for piece, index in vocabulary.items()
        for at in range(1, len(piece))
        if piece[:at] in vocabulary and piece[at:] in vocabulary
    )
    pairs = [(own["tokens"][left], own["tokens"][right]) for _, left, right in merges]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, byte_fallback=True))
    prefix = [normalizers.Prepend("▁")] if own.get("add_space_prefix", True) else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    return tokenizer
