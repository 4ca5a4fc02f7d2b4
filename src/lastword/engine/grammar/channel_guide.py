"""The guide for a format with channels, whose turn is a run of messages.

A header says what its message is, so each grammar binds one part: the answer's binds a message to
the user, and the calls' a message to a tool. The model writes its headers freely for as long as
every kind of message is allowed. Once one is ruled out, a small grammar holds it to the others.
"""

from lastword.core.states import InAnswer, InArguments, InHeader, InReasoning
from lastword.core.turn import Turn
from lastword.engine.grammar.guide import Guide, HeaderRules, Rules


def guide_for(rules: Rules, turn: Turn) -> Guide:
    return ChannelGuide(rules, rules.headers, turn) if rules.headers else Guide(rules, turn)


class ChannelGuide(Guide):
    def __init__(self, rules: Rules, headers: HeaderRules, turn: Turn) -> None:
        self._headers = headers
        self._has_answered = False
        super().__init__(rules, turn)

    def permits(self, token: int) -> bool:
        if self._active:
            return super().permits(token)
        is_early_end = token in self._rules.vocabulary.eos and self._headers.is_bound
        return not (is_early_end and isinstance(self._turn.state, InReasoning))

    def _begin(self) -> None:
        self._pending = None  # It is a header that activates the answer's grammar.
        self._enter_part()

    def _follow(self, token: int) -> bool:
        state = self._turn.state
        if isinstance(state, InArguments) and isinstance(self._state_before, InHeader):
            self._bind_call(state, token)
        elif type(state) is not type(self._state_before):
            self._enter_part()
        if isinstance(state, InHeader):
            return self._turn.calls > 0 and not self._headers.several_calls
        return (
            isinstance(state, InAnswer) and self._active is not None and self._active.is_stopped()
        )

    def _enter_part(self) -> None:
        match self._turn.state:
            case InHeader(lead):
                self._bind_header(lead)
            case InAnswer():
                self._has_answered = True
                self._active = self._rules.answer and self._rules.answer.deep_copy()
            case InReasoning():
                self._active = None
            case _:  # A call's grammar runs on to the end of its message.
                pass

    def _bind_header(self, lead: str) -> None:
        headers, has_called = self._headers, self._turn.calls > 0
        if not (headers.is_bound or headers.forbids_calls or self._must_stop_reasoning):
            self._active = None
            return
        if headers.is_bound and has_called:
            allowed = headers.calls
        else:
            reasoning = () if self._must_stop_reasoning else (headers.reasoning,)
            allowed = (*reasoning, *headers.answer, *headers.calls)
        self._active = headers.matcher(lead, allowed, has_called or self._has_answered).deep_copy()
