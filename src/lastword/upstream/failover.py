"""One reply, from as many replicas as it takes.

Each replica is asked once, and once more to continue a reply that it could not repeat. Until
something has been sent, any of them can start afresh. After that, see `resume`.
"""

import secrets
from collections.abc import Callable
from contextlib import aclosing

import aiohttp

from lastword import logs
from lastword.backends.model import Stream
from lastword.core.errors import RequestError
from lastword.core.estimates import estimate_usage
from lastword.core.events import End, Event, Failure, Text, Usage
from lastword.core.request import Request
from lastword.upstream import errors, openai_request
from lastword.upstream.attempt import Attempt, Setup, counted
from lastword.upstream.replicas import Replica, Replicas
from lastword.upstream.resume import Continuation, Diverged, Repeat, plain_answer

_ADVICE = dict.fromkeys((401, 403), "it refused our key, which --upstream-key-env names") | {
    404: "check the model's name, and that the URL ends in /v1"
}


class Failover:
    def __init__(
        self, setup: Setup, replicas: Replicas, request: Request, on_failure: Callable[[], None]
    ) -> None:
        self._setup = setup
        self._replicas = replicas
        self._request = request
        self._on_failure = on_failure
        self._may_resume = setup.settings.resume and len(replicas.all) > 1
        sampling = request.generation.sampling
        needs_seed = self._may_resume and sampling.seed is None and sampling.temperature != 0
        self._seed = secrets.randbits(31) if needs_seed else None
        self._sent: list[Event] = []
        """Kept only if the reply may be resumed."""

    async def batches(self) -> Stream:
        untried = list(self._replicas.order(self._request))
        has_begun = False
        while True:
            replica = untried.pop(0)
            attempt = Attempt(self._setup, replica, self._request, self._seed)
            try:
                async with aclosing(attempt.batches()) as stream:
                    async for batch in stream:
                        has_begun = True
                        if self._may_resume:
                            self._sent += batch
                        yield batch
                return
            except RequestError as error:
                is_its_own = self._note(replica, error)
                if has_begun:
                    failure = error
                    break
                if not (is_its_own and untried):
                    raise
        assert attempt.reader
        sent_before = len(self._sent)
        if self._may_resume and errors.is_death(failure):
            async with aclosing(self._resumed(untried)) as stream:
                async for batch in stream:
                    self._sent += batch
                    yield batch
        if len(self._sent) == sent_before:
            yield attempt.reader.give_up()
        elif unended := self._unended():
            yield self._failed(unended, failure)

    async def _resumed(self, untried: list[Replica]) -> Stream:
        """The rest of the reply, as far as it can be had. No batch is empty."""
        may_repeat = True
        while untried and self._unended():
            replica = untried[0]
            try:
                server = await replica.identify(self._setup.link(replica, self._request))
                if may_repeat and server.is_deterministic:
                    rest = self._repeated(replica)
                else:
                    may_repeat, rest = False, self._continued(replica)
                async with aclosing(rest):
                    async for batch in rest:
                        if batch:
                            yield batch
            except Diverged:
                may_repeat = False
                continue
            except RequestError as error:
                self._note(replica, error)
            untried.pop(0)

    async def _repeated(self, replica: Replica) -> Stream:
        repeat = Repeat(self._sent)
        attempt = Attempt(self._setup, replica, self._request, self._seed)
        async with aclosing(attempt.batches()) as stream:
            async for batch in stream:
                yield repeat.take(batch)

    async def _continued(self, replica: Replica) -> Stream:
        setup, request, generation = self._setup, self._request, self._request.generation
        answer = plain_answer(request, self._sent)
        if answer is None or not replica.server.continues or setup.settings.protocol != "chat":
            return
        start = answer if request.input.prompts else answer.rstrip()
        onward = openai_request.continued(request, start) if start else request
        before, after = (
            await counted(setup, replica, request),
            await counted(setup, replica, onward),
        )
        is_exact = bool(before and after)
        usage = Usage(before, max(0, after - before)) if before and after else self._estimate()
        used = usage.completion_tokens
        joint = Continuation(answer[len(start) :], usage.prompt_tokens, used, is_exact=is_exact)
        left = None if generation.max_tokens is None else generation.max_tokens - used
        if left is not None and left <= 0:
            yield joint.at_limit()
            return
        onward = onward.with_generation(
            max_tokens=left, min_tokens=max(0, generation.min_tokens - used)
        )
        async with aclosing(Attempt(setup, replica, onward, None).batches()) as stream:
            async for batch in stream:
                yield joint.take(batch)

    def _unended(self) -> list[int]:
        ended = {event.choice for event in self._sent if isinstance(event, End)}
        return [index for index in range(self._request.choices) if index not in ended]

    def _failed(self, choices: list[int], error: RequestError) -> list[Event]:
        failure = Failure.of(error, usage_estimated=True)
        return [*(End(index, failure) for index in choices), self._estimate()]

    def _estimate(self) -> Usage:
        texts = [event.text for event in self._sent if isinstance(event, Text)]
        return estimate_usage(self._request, None, len(texts), sum(map(len, texts)))

    def _note(self, replica: Replica, error: RequestError) -> bool:
        return note_failure(self._replicas, replica, self._request, error, self._on_failure)


def note_failure(
    replicas: Replicas,
    replica: Replica,
    request: Request,
    error: RequestError,
    on_failure: Callable[[], None],
) -> bool:
    """Returns whether the fault is the replica's own. A refusal would be the same anywhere."""
    is_its_own = error.status >= 500 or error.status == 429
    if is_its_own or error.status in _ADVICE:
        logs.warning(
            "upstream failed",
            id=request.envelope.id,
            replica=replicas.all.index(replica),
            status=error.status,
            why=_why(error),
        )
    if is_its_own:
        replicas.failed(replica)
        on_failure()
    if isinstance(error, errors.Unreachable):
        replica.forget()
    return is_its_own


def _why(error: RequestError) -> str | None:
    """For the operator. An upstream's own message is left out, since it may quote a prompt."""
    if isinstance(error.__cause__, aiohttp.ClientConnectorError):
        return str(error.__cause__)
    return error.message if isinstance(error, errors.Interrupted) else _ADVICE.get(error.status)
