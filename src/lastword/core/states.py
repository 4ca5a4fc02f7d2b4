"""Where in its turn a model is: the splitter's states, and every move between them.

Only the splitter changes state. Everything else, such as the guide that applies a grammar, reads
it. So the label that a piece of text gets and the rules that it was written under cannot disagree.

For `<think>Hm.</think><tool_call>{"name": "f", "arguments": {}}</tool_call>` the states are
`AtStart`, `InReasoning`, `InAnswer`, `BeforeName`, `InName`, `InArguments`, `AfterArguments` and
`InAnswer` again. A state changes only once the text leaves no doubt, so `<thi` is still `AtStart`.
"""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class AtStart:
    """Nothing has been said, and the model may open a reasoning block."""


@dataclass(frozen=True)
class InHeader:
    """In a format with channels: the model is saying who its next message is for."""

    lead: str
    """The markup that is due before the header: the last message's end, and this one's start."""


@dataclass(frozen=True)
class InReasoning:
    """Also while a call is drafted there, since only the end of the turn can make that count."""


@dataclass(frozen=True)
class InAnswer:
    pass


@dataclass(frozen=True)
class BeforeName:
    """A call may have begun. Until it names an offered tool, it can still turn out to be text."""


@dataclass(frozen=True)
class InName:
    so_far: str
    has_arguments: bool
    """The arguments came before the name, as they can in a JSON object."""


@dataclass(frozen=True)
class InArguments:
    """The call has been announced, so it cannot be taken back."""

    name: str
    name_end: int
    """The position in the raw text just after the name."""


@dataclass(frozen=True)
class AfterArguments:
    """The arguments are whole and valid, and only closing markup is left."""


@dataclass(frozen=True)
class CutBeforeName:
    """The limit cut a call that had not been announced. Its markup is dropped."""


@dataclass(frozen=True)
class Malformed:
    """An announced call went wrong, so the turn ends with an error."""


InCall: TypeAlias = BeforeName | InName | InArguments | AfterArguments
State: TypeAlias = AtStart | InHeader | InReasoning | InAnswer | InCall | CutBeforeName | Malformed

TRANSITIONS: dict[type[State], set[type[State]]] = {
    AtStart: {InHeader, InReasoning, InAnswer},
    InHeader: {InReasoning, InAnswer, InArguments, CutBeforeName},
    InReasoning: {InHeader, InAnswer},
    InAnswer: {InHeader, InReasoning, BeforeName},
    # Before a name, a call that goes wrong is given back as text. It is malformed only if an earlier
    # call of the same run has been announced, and so the run's markup is already gone.
    BeforeName: {InName, InAnswer, CutBeforeName, Malformed},
    InName: {InName, InArguments, AfterArguments, InAnswer, CutBeforeName, Malformed},
    # A call that the limit cuts keeps its raw prefix, and the turn is back in its answer.
    InArguments: {AfterArguments, InAnswer, Malformed},
    AfterArguments: {InHeader, BeforeName, InAnswer, Malformed},
    CutBeforeName: set(),
    Malformed: set(),
}
