"""A turn that is fed tokens: counting, limits, end tokens, and bytes becoming characters."""

import codecs
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from lastword.core.errors import RequestError
from lastword.core.events import Cause, Ending, Event, Logprobs, Token, TokenLogprob
from lastword.core.request import Request
from lastword.core.splitter import Markup, Phase
from lastword.core.turn import Turn

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(frozen=True)
class Vocabulary:
    pieces: Sequence[bytes]
    """Each token's bytes. For a special token, its spelling."""
    eos: Set[int]
    special: Set[int] = frozenset()
    """Tokens that give no text."""
    markers: Mapping[int, str] = field(default_factory=dict)
    """Tokens that are markers of the model's format."""


class TokenTurn:
    """Judges one token at a time, so nothing past the one that decides the ending is counted."""

    def __init__(
        self,
        choice: int,
        request: Request,
        layout: Markup,
        vocabulary: Vocabulary,
        room: int,
        out: list[Event],
    ) -> None:
        """`room` is how many tokens the context has left."""
        self.turn = Turn(choice, request, layout, out)
        self.count = 0
        self.reasoning_count = 0
        self._request = request
        self._vocabulary = vocabulary
        self._markers = layout.token_markers
        self._stop_tokens = frozenset(() if request.answers_in_json else request.stop_token_ids)
        self._out = out
        self._leading_space = layout.leading_space
        self._utf8 = Utf8Decoder("replace")
        if request.max_tokens is not None and request.max_tokens <= room:
            self.limit, self._limit_cause = request.max_tokens, Cause.MAX_TOKENS
        else:
            self.limit, self._limit_cause = room, Cause.CONTEXT_FULL

    @property
    def phase(self) -> Phase:
        return self.turn.splitter.phase if self.turn.splitter else Phase.ANSWER

    def push(self, token: int, entry: TokenLogprob | None = None, overlap: int = 0) -> None:
        """Take the next token. Call `check_limit` once any other reason to end has had its say.

        `overlap` is how many of its first bytes the prompt already holds.
        """
        turn, request, vocabulary = self.turn, self._request, self._vocabulary
        self.count += 1
        turn.armed = self.count > request.min_tokens
        if request.token_ids:
            self._out.append(Token(turn.choice, token))
        if entry and request.echo:  # Scoring clients count on an entry for every token.
            self._out.append(Logprobs(turn.choice, (entry,)))
            entry = None
        if token in vocabulary.eos and not request.ignore_eos:
            self.end(Cause.END_OF_TURN)
            return
        was_reasoning = self.phase is Phase.REASONING
        piece = vocabulary.pieces[token][overlap:]
        if vocabulary.markers.get(token) in self._markers:
            turn.write(self._utf8.decode(b"", final=True))
            self._write(piece, entry, marker=True)
        elif token not in vocabulary.special:
            self._write(piece, entry)
        elif not was_reasoning and any(piece.decode() in stop for stop in request.text_stops):
            self._write(piece, entry)  # A stop can only see it as text.
        if was_reasoning or self.phase is Phase.REASONING:
            self.reasoning_count = self.count
        if token in self._stop_tokens and self.phase is not Phase.CALL:
            self.end(Cause.STOP_TOKEN, token)

    def _write(self, piece: bytes, entry: TokenLogprob | None, *, marker: bool = False) -> None:
        turn = self.turn
        text = self._utf8.decode(piece.removeprefix(b" ") if self._leading_space else piece)
        self._leading_space = False
        if entry and turn.alignment:
            unfinished = bool(
                self._utf8.getstate()[0]
            )  # Then it has a share in the next character.
            turn.alignment.note(entry, turn.written, turn.written + len(text) + unfinished)
        turn.write(text, token=marker)

    def check_limit(self) -> None:
        if self.count >= self.limit:
            self.end(self._limit_cause)

    def end(
        self, cause: Cause, matched: str | int | None = None, error: RequestError | None = None
    ) -> None:
        self.turn.write(self._utf8.decode(b"", final=True))
        self.turn.end(Ending(cause, matched), error, empty=not self.count)
