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
    """Llama 3's pattern. `digits` is the quantifier for how many digits make one word."""
    return (
        rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


def _cased_words(digits: str, ending: str) -> str:
    """GPT-4o's pattern, in which a capital after a small letter starts a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _PreTokenizer(NamedTuple):
    """How text is split into words. A file gives only a name for this, so each is described here."""

    pattern: str | None = None
    """None stands for GPT-2's pattern."""
    single_digits: bool = False
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges say."""
    nfc: bool = False
    """Text is first put in Unicode's composed form."""


_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer(),
    **dict.fromkeys(["smollm", "refact", "starcoder"], _PreTokenizer(single_digits=True)),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "smaug-bpe"], _PreTokenizer(_plain_words("{1,3}"), whole_words=True)
    ),
    "dbrx": _PreTokenizer(_plain_words("{1,3}")),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _PreTokenizer(_plain_words(""), nfc=True)),
    "tekken": _PreTokenizer(_cased_words("", ""), whole_words=True),
    "gpt-4o": _PreTokenizer(_cased_words("{1,3}", f"{_CONTRACTION}?")),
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
    """Each file's contents, by its name."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    model = fields.get("model")
    if model not in ("gpt2", "llama") or "tokens" not in fields:
        raise ModelError(f"the GGUF tokenizer model {model!r} is not supported; gpt2 and llama are")
    tokens: list[str] = fields["tokens"]
    types = fields.get("token_type") or [TokenType.NORMAL] * len(tokens)
    vocabulary = {
        token: index for index, token in enumerate(tokens) if types[index] != TokenType.UNUSED
    }
    build = _byte_level if model == "gpt2" else _sentence_piece
    tokenizer = build(fields, vocabulary)
    tokenizer.add_tokens(_added_tokens(vocabulary, types))
    ids = {
        name: fields[f"{name}_token_id"]
        for name in ("bos", "eos", "eot", "eom")
        if f"{name}_token_id" in fields
    }
    adds_bos_by_default = model == "llama" or fields.get("pre") == "llama-bpe"
    if "bos" in ids and fields.get("add_bos_token", adds_bos_by_default):
        tokenizer.post_processor = processors.TemplateProcessing(
            "bos $A", special_tokens=[("bos", ids["bos"])]
        )
    sampling = {ours: metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
    return {
        "tokenizer.json": tokenizer.to_str(),
        "chat_template.jinja": metadata.get("tokenizer.chat_template"),
        "tokenizer_config.json": {f"{name}_token": tokens[index] for name, index in ids.items()},
        "generation_config.json": {"eos_token_id": _end_ids(ids, vocabulary, types), **sampling},
    }


def _added_tokens(vocabulary: dict[str, int], types: list[int]) -> list[Any]:
    """The tokens that are matched whole, before text is split into words."""
    added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    return [
        AddedToken(token, special=types[index] != TokenType.USER_DEFINED, normalized=False)
        for token, index in vocabulary.items()
        if types[index] in added
    ]


def _end_ids(named: dict[str, int], vocabulary: dict[str, int], types: list[int]) -> list[int]:
    stated = [index for name, index in named.items() if name != "bos"]
    usual = [vocabulary[token] for token in _END_TOKENS if token in vocabulary]
    return sorted(stated + [index for index in usual if types[index] == TokenType.CONTROL])


def _byte_level(fields: Json, vocabulary: dict[str, int]) -> Any:
    if not (pre := _PRE_TOKENIZERS.get(fields.get("pre", ""))):
        known = ", ".join(_PRE_TOKENIZERS)
        raise ModelError(
            f"the GGUF pre-tokenizer {fields.get('pre')!r} is not supported; these are: {known}"
        )
    merges = [tuple(merge.split(" ")) for merge in fields.get("merges", ())]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre.whole_words))
    stages: list[Any] = []
    if pre.single_digits:
        stages.append(pre_tokenizers.Digits(individual_digits=True))
    if pre.pattern:
        stages.append(pre_tokenizers.Split(Regex(pre.pattern), "isolated"))
    stages.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pre.pattern))
    if pre.nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(stages)
    tokenizer.decoder = decoders.ByteLevel()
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
