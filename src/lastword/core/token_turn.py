"""A turn that is fed tokens: counting, limits, end tokens, and bytes becoming characters."""

import codecs
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from lastword.core.events import Cause, Ending, Event, Logprobs, Token, TokenLogprob
from lastword.core.markup import Markup
from lastword.core.request import Request
from lastword.core.states import AtStart, InCall, InHeader, InReasoning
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
    adds_space: bool = False
    """The tokenizer starts every text with a space of its own."""


class TokenTurn:
    """Judges one token at a time, so nothing past the one that decides the ending is counted."""

    def __init__(
        self,
        choice: int,
        request: Request,
        markup: Markup,
        vocabulary: Vocabulary,
        room: int,
        out: list[Event],
    ) -> None:
        """`room` is how many tokens the context has left."""
        generation, given = request.generation, request.input
        self.turn = Turn(choice, request, markup, out, is_guided=True)
        self.count = 0
        self.reasoning_count = 0
        self._undecided = 0
        """The latest tokens, if they may prove to have opened a reasoning block."""
        if generation.max_tokens is not None and generation.max_tokens <= room:
            self.limit, self._limit_cause = generation.max_tokens, Cause.MAX_TOKENS
        else:
            self.limit, self._limit_cause = room, Cause.CONTEXT_FULL
        self._request = request
        self._vocabulary = vocabulary
        self._markers = markup.token_markers
        self._stop_tokens = frozenset(() if request.answers_in_json else generation.stop_token_ids)
        self._out = out
        starts_free_text = bool(given.messages) and not (given.prefill or generation.constraint)
        self._drops_space = vocabulary.adds_space and starts_free_text
        self._utf8 = Utf8Decoder("replace")

    def push(
        self,
        token: int,
        entry: TokenLogprob | None = None,
        *,
        overlap: int = 0,
        from_grammar: bool = False,
    ) -> None:
        """Take the next token. Call `check_limit` once any other reason to end has had its say.

        `overlap` is how many of its first bytes the prompt already holds.
        """
        turn, generation, vocabulary = self.turn, self._request.generation, self._vocabulary
        self.count += 1
        if self._request.delivery.token_ids:
            self._out.append(Token(turn.choice, token))
        if entry and generation.echo:  # Scoring clients count on an entry for every token.
            self._out.append(Logprobs(turn.choice, (entry,)))
            entry = None
        if token in vocabulary.eos and not generation.ignore_eos:
            self.end(Ending(Cause.END_OF_TURN))
            return
        was_reasoning = isinstance(turn.state, InReasoning)
        piece = vocabulary.pieces[token][overlap:]
        is_marker = vocabulary.markers.get(token) in self._markers
        if is_marker:
            self._flush_bytes()
        is_text = token not in vocabulary.special or (
            not was_reasoning and self._is_in_a_stop(piece)
        )
        if is_marker or is_text:
            text = self._decode(piece, entry)
            turn.write(
                text, token=is_marker, from_grammar=from_grammar, stops_count=self._stops_count
            )
        if was_reasoning or isinstance(turn.state, InReasoning):
            self.reasoning_count += self._undecided + 1
            self._undecided = 0
        elif isinstance(turn.state, AtStart | InHeader):
            self._undecided += 1
        else:
            self._undecided = 0
        if token in self._stop_tokens and not isinstance(turn.state, InCall):
            self.end(Ending(Cause.STOP_TOKEN, token))

    def check_limit(self) -> None:
        if self.count >= self.limit:
            self.end(Ending(self._limit_cause))

    def end(self, ending: Ending) -> None:
        self._flush_bytes()
        self.turn.end(ending, has_tokens=self.count > 0)

    @property
    def _stops_count(self) -> bool:
        return self.count > self._request.generation.min_tokens

    def _is_in_a_stop(self, spelling: bytes) -> bool:
        """A special token gives no text, unless a stop needs to see its spelling."""
        return any(spelling.decode() in stop for stop in self._request.text_stops)

    def _decode(self, piece: bytes, entry: TokenLogprob | None) -> str:
        """The characters that a token completes. Its entry is noted against their positions."""
        text = self._utf8.decode(piece.removeprefix(b" ") if self._drops_space else piece)
        self._drops_space = False
        if entry and (alignment := self.turn.alignment):
            undecoded, _ = self._utf8.getstate()
            # A token that ends within a character also has a share in that character.
            length = len(text) + 1 if undecoded else len(text)
            alignment.note(entry, self.turn.written, self.turn.written + length)
        return text

    def _flush_bytes(self) -> None:
        """An unfinished character becomes U+FFFD."""
        self.turn.write(self._utf8.decode(b"", final=True), stops_count=self._stops_count)
