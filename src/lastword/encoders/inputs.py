"""A request's texts as tokens that fit a model. One that does not is refused with its index."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lastword.checkpoints.checkpoint import Array
from lastword.core.errors import RequestError
from lastword.core.request import Request
from lastword.core.retrieval import Embed, Rerank, Truncation
from lastword.encoders.tokenizer import BARE, Frame, Head, Tokenizer
from lastword.runners.encoding import Tokens

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_OTHER_TOKENIZER = (
    "They may be another tokenizer's: with LangChain, set check_embedding_ctx_length=False"
)


class Prompts(NamedTuple):
    """The words that a model expects before its texts."""

    by_name: Mapping[str, str]
    default_name: str | None

    def chosen_by(self, task: Embed) -> str:
        if task.prompt_name and task.prompt_name not in self.by_name:
            known = ", ".join(self.by_name) or "none"
            message = f"the model has no prompt {task.prompt_name[:80]!r}; it has: {known}"
            raise RequestError(message, "prompt_name")
        for_role = _PROMPT_NAMES[task.role] if task.role else ()
        filled = [name for name in for_role if self.by_name.get(name)]
        names = (task.prompt_name, *filled, *for_role, self.default_name)
        return next((self.by_name[name] for name in names if name and name in self.by_name), "")


def prompt_length(tokenizer: Tokenizer, prompt: str) -> int:
    """With the special tokens before it."""
    if not prompt:
        return 0
    (head,) = tokenizer.heads([prompt], len(prompt))
    return len(tokenizer.single.specials[0]) + head.length


def texts(
    tokenizer: Tokenizer, context: int, request: Request, task: Embed, prompt: str
) -> list[Tokens]:
    """Token ids are taken as they are, so the prompt goes only before text."""
    frame = tokenizer.single if request.input.add_special_tokens else BARE
    limit = _limit(context, task.truncation, frame.size + 1)
    given = request.input.prompts
    heads = tokenizer.heads([prompt + text for text in given if isinstance(text, str)], limit)
    framed = []
    for index, text in enumerate(given):
        try:
            head = next(heads) if isinstance(text, str) else _of_ids(tokenizer, frame, text, task)
            if head.length + frame.size > limit and not task.truncation:
                raise _too_long(head.length + frame.size, limit, "input")
            tokens = frame.around(head.ids[: limit - frame.size])
            if not len(tokens.ids):
                raise RequestError("it has no tokens", "input")
            check_ids(tokenizer, tokens.ids, "input")
        except RequestError as error:
            raise error.of_item("input", index) from None
        framed.append(tokens)
    return framed


def pairs(tokenizer: Tokenizer, context: int, request: Request, task: Rerank) -> list[Tokens]:
    """The longer of a query and a document is cut first."""
    frame, truncation = tokenizer.pair, task.truncation
    limit = _limit(context, truncation, frame.size + 2)
    room = limit - frame.size
    (query,) = tokenizer.heads([request.input.query], limit)
    if query.length > room and not truncation:
        raise _too_long(query.length + frame.size, limit, "query", "the query")
    framed = []
    for index, document in enumerate(tokenizer.heads(list(map(str, request.input.prompts)), limit)):
        try:
            if query.length + document.length > room and not truncation:
                length = query.length + document.length + frame.size
                raise _too_long(length, limit, "documents", "with the query, it")
            ids = document.ids[: truncation and truncation.document_tokens]
            kept = query.ids[: max(room - len(ids), room // 2)]
            tokens = frame.around(kept, ids[: room - len(kept)])
            check_ids(tokenizer, tokens.ids, "documents")
        except RequestError as error:
            raise error.of_item("documents", index) from None
        framed.append(tokens)
    return framed


def check_ids(tokenizer: Tokenizer, ids: Array, param: str) -> None:
    """The kernels check no bounds."""
    if ids.size and (largest := int(ids.max())) >= tokenizer.size:
        message = f"it holds the token id {largest}; ids are 0 to {tokenizer.size - 1}"
        raise RequestError(f"{message}. {_OTHER_TOKENIZER}", param)


def _of_ids(tokenizer: Tokenizer, frame: Frame, given: tuple[int, ...], task: Embed) -> Head:
    """Ids that lack the model's special tokens are most likely tiktoken's, and would mean nothing."""
    ids = np.array(given, np.int64)
    if task.frames_token_ids is not None:
        return Head(ids, len(ids))
    if (text := frame.within(ids)) is None:
        expected = " ... ".join(str(each.tolist()) for each in frame.specials)
        message = f"the ids lack the model's special tokens, {expected}. {_OTHER_TOKENIZER}"
        raise RequestError(f"{message}. If they are its own, set add_special_tokens", "input")
    return Head(text, len(text))


def _limit(context: int, truncation: Truncation | None, least: int) -> int:
    asked = truncation.tokens if truncation else None
    if asked and asked < least:
        message = f"truncate_prompt_tokens must be at least {least}, for the special tokens"
        raise RequestError(message, "truncate_prompt_tokens")
    return min(context, asked or context)


def _too_long(count: int, limit: int, param: str, subject: str = "it") -> RequestError:
    message = f"{subject} is too long: {count} tokens > {limit} maximum. Split it, or set truncate"
    return RequestError(message, param, code="context_length_exceeded")
