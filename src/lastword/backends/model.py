"""What the server and the library need from a model, wherever it runs."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

from lastword.core.errors import RequestError
from lastword.core.events import Event
from lastword.core.request import Control, Request
from lastword.core.retrieval import Embed, Ranking, Rerank, Vectors

Stream: TypeAlias = AsyncGenerator[list[Event], None]
"""Events, in the batches that they became ready in.

A refusal is raised before the first batch, so that batch means "accepted". A later failure is an
`End` with a `Failure`, and closes the stream. The last `End` and the final `Usage` share a batch.
Closing the stream early cancels the work.
"""


class Health(NamedTuple):
    status: int | None
    """What a server answered at its `/health`, or None if it could not be reached."""

    @property
    def is_good(self) -> bool:
        return self.status == 200


class EngineLoad(NamedTuple):
    """Counts by state."""

    requests: Mapping[str, int]
    kv_blocks: Mapping[str, int]


class Tokenizing(Protocol):
    """The capability of a model whose tokenizer is in this process."""

    @property
    def tokenizer_info(self) -> Mapping[str, str | None]:
        """The spellings of `bos_token` and the like, and the `chat_template`."""

    async def tokenize(self, request: Request) -> list[list[int]]:
        """Each prompt's ids, also where they would not fit the context."""

    def detokenize(self, tokens: Sequence[int], param: str) -> str:
        """`param` is the request field to name if an id is out of range."""


class RemoteTokenizing(Protocol):
    """The capability of a model whose server may tokenize for it. The text leaves this process."""

    async def tokenize_remotely(self, request: Request) -> list[int]: ...

    async def detokenize_remotely(self, request: Request, tokens: list[int]) -> str: ...


class Embedding(Protocol):
    async def embed(self, request: Request, task: Embed) -> Vectors: ...


class Reranking(Protocol):
    async def rerank(self, request: Request, task: Rerank) -> Ranking:
        """It may hold more documents than `top_n`."""


class Generating(Protocol):
    """A model, or something that stands in front of one."""

    def generate(self, request: Request, control: Control) -> Stream: ...

    def fingerprint(self, request: Request) -> object: ...


class Model(ABC):
    """What a model can do is stated here, so that nobody has to probe."""

    context: int | None = None
    """The most tokens of a prompt and its reply together, where that is known."""
    generates = True
    repairs_endings = False
    """The replies are another server's, and are put right here."""

    @property
    def tokenizing(self) -> Tokenizing | None:
        return None

    @property
    def remote_tokenizing(self) -> RemoteTokenizing | None:
        return None

    @property
    def embedding(self) -> Embedding | None:
        return None

    @property
    def reranking(self) -> Reranking | None:
        return None

    def cannot(self, asked: Literal["generate", "embed", "rerank"]) -> RequestError:
        """The error for a request of a kind that is not for this model."""
        abilities = {
            "generate text (/v1/chat/completions and the like)": self.generates,
            "embed (/v1/embeddings)": self.embedding,
            "rerank (/v1/rerank)": self.reranking,
        }
        able = " and ".join(words for words, has in abilities.items() if has)
        message = f"this model cannot {asked}; it can {able}"
        return RequestError(message, "model", code="model_not_supported")

    @property
    def ready(self) -> bool:
        return True

    @abstractmethod
    def generate(self, request: Request, control: Control) -> Stream: ...

    @abstractmethod
    async def count_tokens(self, request: Request) -> int: ...

    @abstractmethod
    def fingerprint(self, request: Request) -> object:
        """All that the reply depends on, as JSON-able data, and as little else as possible."""

    async def health(self) -> Health:
        return Health(200 if self.ready else 503)

    async def context_length(self, name: str) -> int | None:
        """`context`, for which an upstream is asked. `name` is the caller's for the model."""
        return self.context

    async def passed_models(self) -> dict[str, int | None]:
        """The names that it can pass on if it stands for a whole server, with their contexts."""
        return {}

    def engine_load(self) -> EngineLoad | None:
        return None

    @abstractmethod
    async def close(self) -> None:
        """Whatever is unfinished ends with an error."""
