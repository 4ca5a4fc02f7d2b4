"""The grammar of an answer, or of calls in a model's own format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from lastword.core.errors import RequestError
from lastword.core.request import Constraint, Tool
from lastword.core.schemas.references import child_path
from lastword.core.schemas.schema import Gap, schema_of
from lastword.core.syntax import Body, CallSyntax, Literals, Tags
from lastword.engine.grammar.graph import Detail, Graph
from lastword.engine.grammar.json_grammar import JsonGrammar
from lastword.engine.grammar.lark import Lark, choice, string
from lastword.engine.grammar.literal_grammar import LiteralGrammar
from lastword.engine.grammar.size import TooLargeError
from lastword.engine.grammar.tagged_grammar import TaggedGrammar
from lastword.engine.grammar.values import Object, Value

_NO_ARGUMENTS = {"additionalProperties": False}
_GAPS_NAMED = 5


class Owner(NamedTuple):
    """Whose schema it is, for errors."""

    param: str
    name: str
    strict: bool

    @classmethod
    def of(cls, holder: Tool | Constraint) -> "Owner":
        if isinstance(holder, Tool):
            return cls("tools", f"the tool {holder.name!r}", holder.strict)
        return cls(holder.param, holder.param, holder.strict)

    def refusal(self, reason: str) -> RequestError:
        return RequestError(f"{self.name} is strict, but {reason}", self.param)


class ReplyGrammar:
    """Each public method returns a Lark expression. A strict schema is enforced whole, or refused."""

    def __init__(self, marker_ids: Mapping[str, int], detail: Detail) -> None:
        """`detail` is the most that is enforced of a schema that is not strict."""
        self.lark = Lark(marker_ids)
        self.unenforced: set[str] = set()
        self._json = JsonGrammar(self.lark)
        self._detail = detail
        self._any_object: Value | None = None

    def answer(self, constraint: Constraint) -> str:
        match constraint.kind:
            case "json":
                root = self._root(constraint.source, Owner.of(constraint), object_only=False)
                return self._json.of(root.possible_options)
            case "regex":
                return f"/{regex_to_lark(constraint.source)}/"
            case "choice":
                return choice(map(string, constraint.source))
            case "grammar":
                try:
                    return self.lark.subgrammar(any_to_lark(constraint.source))
                except Exception as error:  # The GBNF reader raises plain exceptions.
                    message = f"the grammar is neither Lark nor GBNF: {error}"
                    raise RequestError(message, constraint.param) from error

    def calls(
        self, syntax: CallSyntax, tools: Sequence[Tool], *, forced: bool, several: bool
    ) -> str:
        """A whole run of calls."""
        text = self.lark.text
        call = self._call(syntax, syntax.before_name, self._all_arguments(syntax, tools, forced))
        run = f"{text(syntax.start)} {call}"
        if several:
            run += f" ({text(syntax.between)} {call})*"
        if several and syntax.between.startswith("\n") and not syntax.closer:
            return f'{run} "\\n"?'  # Some models end the line before they end the turn.
        return f"{run} {text(syntax.closer)}"

    def rest_of_calls(self, syntax: CallSyntax, tools: Sequence[Tool], *, several: bool) -> str:
        """From the name of a call that the model began by itself, to where it is free again."""
        arguments = self._all_arguments(syntax, tools, forced=False)
        return self._run_on(syntax, self._call(syntax, "", arguments), arguments, several=several)

    def message(
        self, syntax: CallSyntax, tools: Sequence[Tool], *, forced: bool, several: bool
    ) -> str:
        """The name that a header gave, and then the whole text of its message."""
        text, arguments = self.lark.text, self._all_arguments(syntax, tools, forced)
        options = []
        for name, expression in arguments.items():
            heading = syntax.start + syntax.before_name + (name if syntax.has_name else "")
            options.append(f"{string(name)} {text(heading + syntax.after_name)} {expression}")
        return self._run_on(syntax, self.lark.rule(choice(options)), arguments, several=several)

    def _run_on(
        self, syntax: CallSyntax, run: str, arguments: Mapping[str, str], *, several: bool
    ) -> str:
        """A first call, and whatever else there is up to the closer."""
        text = self.lark.text
        if several and syntax.closer:
            run += f" ({text(syntax.between)} {self._call(syntax, syntax.before_name, arguments)})*"
        return f"{run} {text(syntax.closer)}"

    def _call(self, syntax: CallSyntax, before_name: str, arguments: Mapping[str, str]) -> str:
        text = self.lark.text

        def heading(name: str) -> str:
            if not syntax.label:
                return text(before_name + name + syntax.after_name)
            return f"{text(before_name + name)} ({text(syntax.label)})? {text(syntax.after_name)}"

        options = (f"{heading(name)} {expression}" for name, expression in arguments.items())
        return self.lark.rule(choice(options))

    def _all_arguments(
        self, syntax: CallSyntax, tools: Sequence[Tool], forced: bool
    ) -> dict[str, str]:
        """The rest of a call after its name. Unless forced or strict, it need only be well formed."""
        arguments, closer = {}, self.lark.text(syntax.after_arguments)
        write = self._arguments_writer(syntax.body)
        for tool in tools:
            if forced or tool.strict:
                root = self._root(
                    tool.parameters or _NO_ARGUMENTS, Owner.of(tool), object_only=True
                )
            else:
                root = self._any_object or self._root({}, Owner.of(tool), object_only=True)
                self._any_object = root
            arguments[tool.name] = self.lark.rule(write(root, closer))
        return arguments

    def _arguments_writer(self, body: Body | Tags | Literals) -> Callable[[Value, str], str]:
        """Gives the expression for some arguments, followed by a closer."""
        match body:
            case Tags():
                return TaggedGrammar(self.lark, self._json, body).of
            case Literals():
                return LiteralGrammar(self.lark, body).arguments
            case Body():
                return lambda root, closer: f"{self._json.of(root.possible_options)} {closer}"

    def _root(self, source: Any, owner: Owner, *, object_only: bool) -> Value:
        if owner.strict:
            return _strict_root(source, owner, object_only=object_only)
        for detail in list(Detail)[self._detail :]:
            try:
                graph = Graph(schema_of(source), detail, object_only=object_only)
            except TooLargeError:
                continue
            if graph.root.possible:
                self.unenforced.update(gap.keyword for gap in graph.gaps)
                return graph.root
        self.unenforced.add("type")  # A tool's schema names some type other than an object.
        return self._root({}, owner, object_only=object_only)


def _strict_root(source: Any, owner: Owner, *, object_only: bool) -> Value:
    try:
        graph = Graph(schema_of(source), Detail.ALL, object_only=object_only)
    except TooLargeError as error:
        raise owner.refusal(f"its schema cannot be compiled: {error}") from None
    if graph.gaps:
        raise owner.refusal(f"this cannot be enforced: {_listed(graph.gaps)}")
    if not graph.root.possible:
        raise owner.refusal(f"no value can satisfy its schema at #{_impossible_path(graph.root)}")
    return graph.root


def _impossible_path(value: Value) -> str:
    """Follow required keys down to the value that nothing fits."""
    path, seen = "", {value}
    while len(value.options) == 1 and isinstance(shape := value.options[0], Object):
        name = next((name for name, each in shape.required.items() if not each.possible), None)
        if name is None or (value := shape.required[name]) in seen:
            break
        seen.add(value)
        path = child_path(f"{path}/properties", name)
    return path[:200]


def _listed(gaps: list[Gap]) -> str:
    distinct = list(dict.fromkeys(gaps))
    named = ", ".join(f"{gap.keyword} at #{gap.path[:200]}" for gap in distinct[:_GAPS_NAMED])
    more = len(distinct) - _GAPS_NAMED
    return f"{named}, and {more} more" if more > 0 else named
