"""`lastword chat` at work: a conversation with its commands, or one answer for a script."""

import contextlib
import re
import sys

import msgspec
import typer

from lastword.cli.dialogue import Dialogue, Partner
from lastword.cli.options import given, printable
from lastword.cli.printer import print_reply
from lastword.core.errors import LastwordError, RequestError
from lastword.core.events import Cause

_HELP = '''\
/system TEXT      Set the system prompt. With no text, remove it
/set NAME VALUE   Set an option, as in /set temperature 0.2. With no value, unset it
/set              Show the system prompt and the options
/clear            Forget the conversation
/exit             Quit, as Ctrl-D does
"""               Begin or end a message of several lines
Ctrl-C stops a reply.'''
_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL)
"""A line that starts with a path, such as /etc/hosts, is a message."""
_QUOTES = '"""'
_CUT_SHORT, _INTERRUPTED = 3, 130


def answer_once(partner: Partner, dialogue: Dialogue, question: str) -> int:
    """Standard output gets the answer alone. Returns the exit status."""
    _, cause = print_reply(partner.answer(dialogue, question), asides=sys.stderr)
    is_as_asked = cause is Cause.MAX_TOKENS and dialogue.options["max_tokens"] is not None
    if cause.finished or is_as_asked:
        return 0
    return _INTERRUPTED if cause is Cause.CANCELLED else _CUT_SHORT


def converse(partner: Partner, dialogue: Dialogue) -> None:
    with contextlib.suppress(ImportError):
        import readline  # It gives `input` line editing and history.

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.

    typer.secho(
        f"{printable(partner.model)}. /help lists the commands, and Ctrl-D quits.", dim=True
    )
    while (line := _read()) is not None:
        command = _COMMAND.fullmatch(line)
        if command and command[1] in ("exit", "quit", "bye"):
            return
        try:
            if command:
                _obey(command[1], command[2] or "", dialogue)
            elif line:
                _ask(partner, dialogue, line)
        except LastwordError as error:
            is_full = isinstance(error, RequestError) and error.code == "context_length_exceeded"
            advice = ". Use /clear to start again" if is_full else ""
            typer.secho(printable(f"{error}{advice}"), fg="red")


def _read() -> str | None:
    """None at the end of the input."""
    try:
        line = input("> ").strip()
        if not line.startswith(_QUOTES):
            return line
        lines = [line.removeprefix(_QUOTES)]
        while not lines[-1].rstrip().endswith(_QUOTES):
            lines.append(input(". "))
        return "\n".join(lines).rstrip().removesuffix(_QUOTES).strip("\n")
    except (EOFError, KeyboardInterrupt):
        typer.echo()
        return None


def _ask(partner: Partner, dialogue: Dialogue, question: str) -> None:
    answer, _ = print_reply(partner.answer(dialogue, question), asides=sys.stdout)
    if answer:  # A blocked message that stayed would block every later one.
        dialogue.remember(question, answer)


def _obey(command: str, argument: str, dialogue: Dialogue) -> None:
    match command:
        case "help" | "?":
            typer.echo(_HELP)
        case "clear":
            dialogue.history.clear()
        case "system":
            dialogue.system = argument
        case "set" if argument:
            name, _, text = argument.partition(" ")
            name = name.replace("-", "_")
            dialogue.set(name, _value(name, text.strip()))
        case "set":
            chosen = given(system=dialogue.system or None, **dialogue.options)
            typer.echo("\n".join(f"{n} {v!r}" for n, v in chosen.items()) or "Nothing is set.")
        case _:
            raise LastwordError(f"there is no command /{command}, and /help lists them")


def _value(name: str, text: str) -> object:
    """JSON, or else the text itself."""
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError:
        return text or None
    return text if name == "stop" and not isinstance(value, str | list) else value
