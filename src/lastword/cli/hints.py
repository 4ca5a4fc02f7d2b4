"""Errors for another server's flags and commands, which name ours."""

from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from lastword.core.spellings import flag_advice

_COMMANDS = {
    "run": "chat",
    "start": "serve",
    "pull": "models pull",
    "list": "models list",
    "ls": "models list",
    "rm": "models remove",
}
"""Ollama's, and ours."""


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """This looks before the parser does, which would read `-ngl` as `-n -g -l`."""
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        takes_value = {flag: not each.is_flag for each in options for flag in each.opts}
        words = iter(args)
        for word in words:
            flag, has_value, _ = word.partition("=")
            if word == "--":
                break
            if flag in takes_value:
                if takes_value[flag] and not has_value:
                    next(words, None)
            elif flag.startswith("-") and (advice := flag_advice(flag, set(takes_value))):
                ctx.fail(f"There is no option {flag}: {advice}.")
        return super().parse_args(ctx, args)


class Group(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in self.commands and (ours := _COMMANDS.get(args[0])):
            ctx.fail(f"There is no command {args[0]}: use lastword {ours}.")
        return super().resolve_command(ctx, args)
