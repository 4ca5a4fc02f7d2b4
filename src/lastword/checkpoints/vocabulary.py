"""A model's tokenizer, from its files."""

import tokenizers

from lastword.checkpoints.checkpoint import Checkpoint
from lastword.core.errors import ModelError

_BERT_TOKENIZERS = (None, "BertTokenizer", "DistilBertTokenizer")


def read_tokenizer(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    text = checkpoint.text("tokenizer.json") or _from_word_pieces(checkpoint)
    if text is None:
        raise ModelError(f"{checkpoint.source} has no tokenizer.json")
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises plain exceptions.
        raise ModelError(f"cannot read the tokenizer of {checkpoint.source}: {error}") from error


def _from_word_pieces(checkpoint: Checkpoint) -> str | None:
    """Older BERT models have only a list of their tokens."""
    listed, config = checkpoint.text("vocab.txt"), checkpoint.settings("tokenizer_config.json")
    kind = config.get("tokenizer_class")
    if not listed or (kind and kind.removesuffix("Fast")) not in _BERT_TOKENIZERS:
        return None
    ids = {token: index for index, token in enumerate(listed.removesuffix("\n").split("\n"))}
    if not {"[CLS]", "[SEP]", "[UNK]"} <= ids.keys():
        return None
    built = tokenizers.BertWordPieceTokenizer(
        ids,
        lowercase=config.get("do_lower_case", True),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
    )
    added = checkpoint.settings("added_tokens.json")
    built.add_tokens([token for token in sorted(added, key=added.__getitem__) if token not in ids])
    return str(built.to_str())
