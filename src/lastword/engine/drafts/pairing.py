"""Whether one model can draft for another."""

from lastword.core.errors import ModelError
from lastword.engine.tokenizer import Tokenizer


def shared_vocabulary(model: Tokenizer, draft: Tokenizer, pairing: str) -> int:
    """How many token ids the two share. Padding, and the names of added tokens, may differ."""
    added = {*model.added.values(), *draft.added.values()}
    for token, (ours, theirs) in enumerate(zip(model.pieces, draft.pieces, strict=False)):
        if ours != theirs and token not in added:
            first, second = (piece.decode(errors="replace") for piece in (theirs, ours))
            raise ModelError(
                f"{pairing}: their vocabularies differ (token {token} is {first!r} in one and "
                f"{second!r} in the other). Choose a smaller model of the same family"
            )
    return min(len(model.pieces), len(draft.pieces))
