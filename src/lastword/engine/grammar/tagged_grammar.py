"""The grammar of a call's arguments, in the formats that put each between tags.

A string is written raw, and ends at the first closing tag. Any other value is JSON.
"""

from lastword.core.syntax import TYPE, Tags
from lastword.engine.grammar.characters import as_text, either, literal
from lastword.engine.grammar.json_grammar import JsonGrammar, other_key
from lastword.engine.grammar.lark import Lark, choice, string
from lastword.engine.grammar.literal_grammar import constants
from lastword.engine.grammar.members import Members, member_list
from lastword.engine.grammar.scalars import Constants, Numbers, Strings, Words
from lastword.engine.grammar.values import Object, Option, Value


class TaggedGrammar:
    def __init__(self, lark: Lark, json_grammar: JsonGrammar, tags: Tags) -> None:
        self._lark = lark
        self._json = json_grammar
        self._tags = tags

    def of(self, root: Value, closer: str) -> str:
        """The arguments, and then the expression `closer`."""
        shapes = [option for option in root.possible_options if isinstance(option, Object)]
        return choice(self._arguments(shape, closer) for shape in shapes)

    def _arguments(self, shape: Object, closer: str) -> str:
        lark, tags = self._lark, self._tags
        any_key = rf"/[^<>\n{literal(tags.before_value[0])}]+/"
        type_word = choice(map(string, sorted({word for _, word in tags.type_words})))
        before_value = f" {type_word} ".join(map(lark.text, tags.before_value.split(TYPE)))

        def member(key: str, value: Value) -> str:
            tag = f"{lark.text(tags.before_key)} {key} {before_value}"
            return f"{tag} {lark.rule(self._value(value.possible_options))}"

        others = [
            member(
                lark.terminal(f"{any_key} & {other_key(shape, each, as_text, literal)}"), each.value
            )
            for each in shape.possible_others
        ]
        members = Members(
            [member(string(name), value) for name, value in shape.required.items()],
            [member(string(name), value) for name, value in shape.possible_optional.items()],
            lark.rule(choice(others)) if others else None,
            "",
            closer,
        )
        return member_list(lark, shape, members)

    def _value(self, options: list[Option]) -> str:
        """A value with its closing tag. All the scalars are one terminal, so none outruns another."""
        terminals = [_terminal(option) for option in options]
        scalars = [terminal for terminal in terminals if terminal]
        nested = [
            option for option, terminal in zip(options, terminals, strict=True) if not terminal
        ]
        # Raw text would outrun the first token of an array, so beside one it must be able to finish it.
        has_strings = any(isinstance(option, Strings) for option in options)
        if Strings() in options or (has_strings and nested):
            return self._closed(None)
        alternatives = [self._closed(choice(scalars))] if scalars else []
        if nested:
            alternatives.append(
                f"{self._json.of(nested)} {self._lark.text(self._tags.after_value)}"
            )
        return choice(alternatives)

    def _closed(self, text: str | None) -> str:
        """Text that a terminal matches, or else any, and then the closing tag."""
        lark, after_value = self._lark, self._tags.after_value
        closer = after_value.strip("\n")
        newline, _, rest = after_value.partition(closer)
        if text and newline:  # The reader drops one newline before the tag, if there is one.
            text = f'({text} "\\n" | {text} & ~/(?s:.*)\\n/)'
        return f"{lark.text_until(text, closer)} {lark.text(rest)}"


def _terminal(option: Option) -> str | None:
    match option:
        case Strings():
            return option.terminal(as_text)
        case Words(texts):
            return f"/(?:{either(map(literal, texts))})/"
        case Constants(values):
            return constants(values)
        case Numbers(terminal):
            return f"({terminal})"
        case _:
            return None
