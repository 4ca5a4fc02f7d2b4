"""How byte-level BPE splits text into words. A GGUF file gives only a name for that."""

from typing import NamedTuple

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _plain_words(digits: str, letters: str = r"\p{L}") -> str:
    """Llama 3's pattern. `digits` matches those that make one word."""
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{others}|{_SPACES}"


def _cased_words(digits: str, ending: str) -> str:
    """GPT-4o's pattern, in which a capital after a small letter starts a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits the pieces that the one before it left."""
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges say."""
    nfc: bool = False
    """Text is first put in Unicode's composed form."""
    adds_bos: bool = False
    """Unless the file says otherwise."""


_LLAMA3 = (_plain_words(_THREE_DIGITS),)
_DEEPSEEK3 = (
    _THREE_DIGITS,
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+",
    _DIGIT,
)
_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo exaone4 granite-docling": PreTokenizer((_GPT2,)),
    "smollm refact starcoder command-r exaone": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": PreTokenizer(
        _LLAMA3, whole_words=True, adds_bos=True
    ),
    "smaug-bpe glm4 glm5": PreTokenizer(_LLAMA3, whole_words=True),
    "dbrx chatglm-bpe": PreTokenizer(_LLAMA3),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_plain_words(_DIGIT),), nfc=True),
    "stablelm2 hunyuan solar-open": PreTokenizer((_plain_words(_DIGIT),)),
    "qwen35": PreTokenizer((_plain_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT, ""),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 minimax-m2": PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense": PreTokenizer(_DEEPSEEK3),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
