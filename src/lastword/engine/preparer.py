"""All of a request's work before its first step: template, tokens and grammar.

It runs in worker threads. All of a model's tables of tokens are here, and go when this does.
"""

import secrets
from collections.abc import Callable, Set
from functools import cached_property

from msgspec.structs import replace

from lastword.core.errors import RequestError
from lastword.core.events import Event
from lastword.core.markup import Markup
from lastword.core.repetition.settings import RepetitionSetting
from lastword.core.request import Control, Prompt, Request, Sampling
from lastword.core.spellings import advised, field_advice
from lastword.core.token_turn import Vocabulary
from lastword.engine.grammar.compiler import Grammars
from lastword.engine.healing import PrefixIndex
from lastword.engine.infiller import Infiller, ending_at_suffix
from lastword.engine.job import Job
from lastword.engine.sampling import with_defaults
from lastword.engine.tokenizer import Tokenizer, too_long
from lastword.formats.conversation import Conversations
from lastword.formats.infill import infill_of


class Preparer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        conversations: Conversations | None,
        eos: Set[int],
        defaults: Sampling,
        context: int,
        repetition_detection: RepetitionSetting = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.conversations = conversations
        spellings = conversations.format.markers if conversations else set()
        markers = {tokenizer.added[each]: each for each in spellings & tokenizer.added.keys()}
        self.vocabulary = Vocabulary(
            tokenizer.pieces, eos, tokenizer.special | eos, markers, tokenizer.adds_space
        )
        format_ = conversations.format if conversations else None
        self._grammars = Grammars(tokenizer, self.vocabulary, format_)
        infill = infill_of(tokenizer.added)
        self._infiller = Infiller(infill, tokenizer, self.vocabulary) if infill else None
        self._defaults = defaults
        self._context = context
        self._repetition_detection = repetition_detection

    @property
    def infiller(self) -> Infiller:
        if not self._infiller:
            message = "this model has no fill-in-the-middle tokens: it can only continue a prompt"
            raise RequestError(message, "suffix")
        return self._infiller

    @cached_property
    def _prefixes(self) -> PrefixIndex:
        return PrefixIndex(self.vocabulary)

    def warm_up(self) -> None:
        """Build the token tables now. That holds the GIL, so later it would stall every stream."""
        _ = self._grammars.llg_tokenizer(), self._prefixes

    def job(
        self, request: Request, control: Control, deliver: Callable[[list[Event]], None]
    ) -> Job:
        self._check(request)
        request = request.with_default_repetition(self._repetition_detection)
        prompts, markup = self.prompts(request, self._context)
        if not all(prompts):
            raise RequestError("the prompt is empty", "prompt")
        sampling = with_defaults(request.generation.sampling, self._defaults)
        if sampling.seed is None:
            sampling = replace(sampling, seed=secrets.randbits(64))
        echoed = request.input.prompts if request.generation.echo else ()
        return Job(
            request=ending_at_suffix(request),
            prompts=prompts,
            sampling=sampling,
            vocabulary=self.infiller.vocabulary if request.input.suffix else self.vocabulary,
            deliver=deliver,
            control=control,
            markup=markup,
            rules=self._grammars.rules(request, markup),
            echoes=[p if isinstance(p, str) else self.tokenizer.decode(p) for p in echoed],
            prefixes=self._prefixes if request.input.continued_text else None,
        )

    def _check(self, request: Request) -> None:
        generation = request.generation
        if generation.foreign:
            name = generation.foreign[0]
            problem = f"{name} is not supported for a model that runs here"
            advice = field_advice(name, request.envelope.origin.protocol)
            raise RequestError(advised(problem, advice), name)
        if request.input.continued_text and (
            generation.constraint or generation.tool_choice.forced
        ):
            message = "a message cannot be continued under a grammar or a forced call"
            raise RequestError(message, "messages")
        self.tokenizer.check(generation.stop_token_ids, "stop_token_ids")
        self.tokenizer.check(generation.sampling.logit_bias or (), "logit_bias")

    def prompts(self, request: Request, limit: int) -> tuple[list[list[int]], Markup]:
        if raw := request.input.prompts:
            return [self._raw_prompt(request, prompt, limit) for prompt in raw], Markup()
        if not self.conversations:
            message = (
                "this model has no chat template: give one with --chat-template,"
                " or send a plain prompt (over HTTP, to /v1/completions)"
            )
            raise RequestError(message, "messages")
        rendered = self.conversations.render(request)
        markup = Markup.of(
            request,
            self.conversations.format,
            may_reason=rendered.may_reason,
            starts_open=rendered.starts_open,
            added_tokens=self.tokenizer.added,
        )
        return [self.tokenizer.encode_prompt(rendered.pieces, limit)], markup

    def _raw_prompt(self, request: Request, prompt: Prompt, limit: int) -> list[int]:
        suffix, special = request.input.suffix, request.input.add_special_tokens
        if suffix:
            tokens = self.infiller.prompt(prompt, suffix, limit, add_special=special)
        elif isinstance(prompt, str):
            tokens = self.tokenizer.encode_prompt([prompt], limit, add_special_tokens=special)
        elif len(prompt) > limit:
            raise too_long(len(prompt), limit)
        else:
            tokens = list(prompt)
        self.tokenizer.check(tokens, "prompt")
        return tokens
