"""A request's thinking switch and effort level, as the arguments that one template understands."""

import re

from lastword.core.events import Json
from lastword.formats.probes import SWITCHES, USER, Prober

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL = ("low", "medium", "high")
_NAMES = ("reasoning_effort", "reasoning_strength", "thinking_effort")
_OFF = ("none", "no_think")
_NONSENSE = "zq_level"


class Efforts:
    def __init__(self, prober: Prober) -> None:
        source = prober.template.source
        self._names = [name for name in _NAMES if name in source] or _NAMES[:1]

        def rendered(level: str | None) -> str:
            arguments = dict.fromkeys(SWITCHES, True) | dict.fromkeys(self._names, level)
            given = {name: value for name, value in arguments.items() if value}
            return prober.render([USER], open_turn=True, **given)

        quoted = set(re.findall(r"""['"](\w+)['"]""", source))
        prompts = {level: text for level in (*LEVELS, *_OFF) if (text := rendered(level))}
        unknown = rendered(_NONSENSE)
        if not unknown:  # It refuses what it does not know.
            known = set(prompts)
        elif _NONSENSE in unknown.lower():  # It prints whatever it is given.
            known = {*_USUAL, *quoted.intersection(LEVELS)}
        else:  # It falls back to a default, which is taken for "medium" unless it has a name.
            known = {level for level, text in prompts.items() if text != unknown}
            default = quoted.intersection(LEVELS) - known
            known |= (default or {"medium"}) if known else set(LEVELS)
        self._levels = [level for level in LEVELS if level in known]
        self._off = next((level for level in _OFF if level in known), None)
        self._needs_level = self._off is not None and rendered(None) == prompts[self._off]
        self._has_switch = prober.has_switch

    def arguments(self, thinking: bool | None, effort: str | None) -> Json:
        arguments: Json = {} if thinking is None else dict.fromkeys(SWITCHES, thinking)
        if level := self._level(thinking, effort):
            arguments |= dict.fromkeys(self._names, level)
        return arguments

    def _level(self, thinking: bool | None, effort: str | None) -> str | None:
        if thinking is False:
            return None if self._has_switch else self._off or self._nearest("minimal")
        if effort:
            return self._nearest(effort if effort in LEVELS else "high")
        return self._nearest("high") if thinking and self._needs_level else None

    def _nearest(self, effort: str) -> str | None:
        """Of two that are as near, the higher."""
        wanted = LEVELS.index(effort)
        highest_first = self._levels[::-1]
        return min(highest_first, key=lambda each: abs(LEVELS.index(each) - wanted), default=None)
