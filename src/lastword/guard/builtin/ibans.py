"""International bank account numbers, checked against their country's format and checksum."""

import re

from lastword.guard.builtin.scanner import END, START, Rule, Span

_HEAD = f"{START}[A-Za-z]{{2}}[0-9]{{2}}"
# No group of an IBAN opens with five letters, so a longer word ends the candidate.
_CHARACTER = "(?:(?:(?: {1,2}|[.-])(?![A-Za-z]{5}))?[0-9A-Za-z])"
_GROUP = re.compile("[0-9A-Za-z]+")
_SHORTEST = 15


def _locate(match: re.Match[str]) -> Span | None:
    """The short words that follow an IBAN look like more groups, so each prefix is tried."""
    from stdnum import iban

    code = ""
    for group in _GROUP.finditer(match.string, *match.span()):
        code += group[0]
        # National check digits are left alone: a number that fails only those is still private.
        if len(code) >= _SHORTEST and iban.is_valid(code, check_country=False):
            return match.start(), group.end()
    return None


IBAN = Rule(
    label="iban",
    candidate=re.compile(f"{_HEAD}{_CHARACTER}{{11,30}}{END}"),
    locate=_locate,
    undecided=f"{_HEAD}{_CHARACTER}{{0,34}}+[ .-]{{0,2}}",
    # With no checksum to go by, a run of digits is what tells an account from a code and prose.
    cut_short=re.compile(
        rf"(?P<value>{_HEAD}(?=.{{0,8}}[0-9]{{4}}){_CHARACTER}{{8,29}}+)[ .-]{{0,2}}\Z"
    ),
)
