"""What a request can ask for in place of a reply: its texts as vectors, or ranked for a query.

The texts are the request's `prompts`, so that limits, guards and quotas see them like any others.
"""

from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

from lastword.core.errors import RequestError


class Truncation(Struct, frozen=True):
    """Leave to cut the end off a text that is too long. Without it, such a text is refused."""

    tokens: int | None = None
    """The most for a whole text or pair, if that is fewer than the model's own limit."""
    document_tokens: int | None = None


class Embed(Struct, frozen=True, kw_only=True):
    truncation: Truncation | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    """One of the model's own prompts, which goes before each text."""
    role: Literal["query", "document"] | None = None
    """Chooses the model's prompt for such texts, if it has one."""
    frames_token_ids: bool | None = None
    """Whether token ids are given the model's special tokens. None expects them to have those."""
    as_base64: bool = False

    def check_dimensions(self, most: int) -> None:
        if self.dimensions and self.dimensions > most:
            message = f"dimensions is {self.dimensions}, but the model's vectors have {most}"
            raise RequestError(message, "dimensions")


class Rerank(Struct, frozen=True, kw_only=True):
    truncation: Truncation | None = None
    top_n: int | None = None
    returns_documents: bool = True


Task: TypeAlias = Embed | Rerank


class Vectors(NamedTuple):
    rows: list[bytes]
    """Each text's, as little-endian float32."""
    prompt_tokens: int


class Ranked(Struct, frozen=True):
    index: int
    """The document's place in the request."""
    score: float


class Ranking(NamedTuple):
    best_first: list[Ranked]
    prompt_tokens: int
