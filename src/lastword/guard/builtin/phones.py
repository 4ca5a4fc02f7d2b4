"""Phone numbers.

A candidate is a run of groups of digits. Three shapes need no other evidence: an international
number, a North American number with its punctuation, and a national number that starts with 0 and
is grouped as some country groups it. Any other run needs words that say what it is.
"""

import re
from itertools import pairwise

from lastword.guard.builtin.numbering_plans import Standing, is_national_layout, standing
from lastword.guard.builtin.phone_cues import Cue, cue_for
from lastword.guard.builtin.scanner import END, START, Rule, Span

_FEWEST_DIGITS, _MOST_DIGITS = 6, 15

_GROUP = r"(?:\(\+?[0-9]{1,5}\)|[0-9]{1,15}+(?![0-9]))"
_RUN = rf"\+?{_GROUP}(?:(?: - |  |[ ./-])?{_GROUP}){{0,7}}+"
_ENOUGH_DIGITS = rf"(?=(?:[ .()/+-]{{0,5}}+[0-9]){{{_FEWEST_DIGITS}}})"
# In the middle of a run, only punctuation of its own can show where a number starts.
_START = (
    rf"(?=[0-9+(]){START}(?<![0-9][.-])"
    r"(?:(?<![0-9][ /])(?<![0-9]  )|(?=[+(]|(?:1-)?[0-9]{3}[.-][0-9]{3}[.-]))"
)
_EXTENSION = rf"(?i:,? ?(?:x|ext\.?|extension) ?[0-9]{{1,6}}{END})"
# A signature may name a number afterwards. More words make it a count: "1 200 300 office workers".
_LABEL = r"(?i:[ (-]{1,2}(?:office|fax|mobile|cell|home|work|phone|tel)(?! ?[a-z]))"
_CANDIDATE = re.compile(
    rf"{_START}{_ENOUGH_DIGITS}(?P<run>{_RUN})"
    rf"(?:{_EXTENSION}|(?=(?P<label>{_LABEL})|(?P<letter>[A-Za-z])|))"
)

_DIGITS = re.compile("[0-9]+")
_BREAK = re.compile("(?<=[0-9])[ /]")
_NORTH_AMERICAN_START = (
    r"(?:(?:\+?1|001)[ .-]?)?"
    r"(?:\([0-9]{3}\)[ .-]{0,2}[0-9]{3}[ .-]?|[2-9][0-9]{2}(?:[ ./-][0-9]{3}[.-]| - [0-9]{3} - ))"
)
_NORTH_AMERICAN = re.compile(f"{_NORTH_AMERICAN_START}[0-9]{{4}}")
_SPACED_NORTH_AMERICAN = re.compile("(?:1 )?[0-9]{3} {1,2}[0-9]{3} {1,2}[0-9]{4}")
_DATE = re.compile(
    r"\+?(?:(?:19|20)[0-9]{2}[./-][01]?[0-9][./-][0-3]?[0-9]"
    r"|[0-3]?[0-9][./-][0-3]?[0-9][./-](?:19|20)[0-9]{2}"
    r"|[0-3][0-9][./-][0-3][0-9][./-][0-9]{2}(?= ))(?![0-9])"
)
_DECIMAL = re.compile(r"(?<![0-9.])[0-9]+\.[0-9]+(?![0-9.])")
_YEARS = re.compile("(?:19|20)[0-9]{2}(?:[ /-]+(?:19|20)[0-9]{2})+")
_BARE_TIME_OR_AMOUNT = re.compile("1[0-9]{9}|(?:19|20)[0-9]{2}[01][0-9][0-3][0-9]|[1-9][0-9]*000")
_IP_ADDRESS = re.compile(r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}")


def _is_list(groups: list[str]) -> bool:
    """Whether the groups are single digits, round numbers, sizes in binary, or in order."""
    values = [int(group) for group in groups]
    are_small_and_sorted = len(values) >= 5 and values == sorted(values) and values[-1] < 60
    return len(values) >= 3 and (
        are_small_and_sorted
        or sum(len(group) == 1 for group in groups) > 3
        or all(value % 10 == 0 for value in values)
        or all(value % 16 == 0 for value in values)
        or all(b == a + 1 for a, b in pairwise(values))
    )


def _is_international(number: str) -> bool:
    # The 0 of +44 (0)20 is dialled only from inside the country.
    groups = _DIGITS.findall(number.replace("(0)", " "))
    digits = "".join(groups)
    if _DECIMAL.search(number) or not 7 <= len(digits) <= _MOST_DIGITS + 2:
        return False
    if "+" in number:
        # A short number with a plus may be a signed quantity, so it has to be in use.
        verdict = standing(digits)
        is_long = len(digits) >= 11 and not _is_list(groups)
        return verdict is Standing.ASSIGNED or (verdict is Standing.POSSIBLE and is_long)
    has_exit_code = digits.startswith("00") and len(groups) > 1 and len(groups[0]) > 2
    return has_exit_code and standing(digits[2:]) is Standing.ASSIGNED


def _is_north_american(number: str) -> bool:
    if not _NORTH_AMERICAN.fullmatch(number):
        return False
    return "(" in number or not _is_list(_DIGITS.findall(number))


def _is_national(number: str, groups: list[str]) -> bool:
    digits = "".join(groups)
    # Only an area code has brackets. Later ones hold something else, such as a citation's year.
    if "(" in number[1:] or _DECIMAL.search(number) or _is_list(groups):
        return False
    if _SPACED_NORTH_AMERICAN.fullmatch(number) and not digits.startswith("0"):
        return standing(f"1{digits[-10:]}") is Standing.ASSIGNED
    # Nine digits with dashes are more often a postal code or a social security number.
    fewest = 9 if " " in number else 10
    has_trunk_prefix = digits.startswith("0") and not digits.startswith("00")
    is_grouped = len(groups) > 1 and fewest <= len(digits) <= 12
    return has_trunk_prefix and is_grouped and is_national_layout(groups)


def _fits_a_hint(number: str, groups: list[str]) -> bool:
    """Words such as "call" and "message" also come before amounts, times and addresses."""
    if len(groups) == 1:
        return 8 <= len(groups[0]) <= 12 and not _BARE_TIME_OR_AMOUNT.fullmatch(groups[0])
    return not (
        sum(map(len, groups)) == _FEWEST_DIGITS
        or _DECIMAL.search(number)
        or _YEARS.fullmatch(number)
        or _IP_ADDRESS.fullmatch(number)
        or _is_list(groups)
        or groups[-1] == "000"
    )


def _is_phone_by_context(match: re.Match[str], number: str) -> bool:
    groups = _DIGITS.findall(number)
    if not _FEWEST_DIGITS <= sum(map(len, groups)) <= _MOST_DIGITS:
        return False
    is_whole_run = number == match["run"]
    if is_whole_run and _is_national(number, groups):
        return True
    cue = cue_for(match)
    is_labelled = is_whole_run and match["label"] is not None and not _YEARS.fullmatch(number)
    return cue is Cue.NAME or is_labelled or (cue is Cue.HINT and _fits_a_hint(number, groups))


def _locate(match: re.Match[str]) -> Span | None:
    run = match["run"]
    if _DATE.match(run):
        return None
    # Another number may follow after a space, so each part of the run is tried, longest first.
    numbers = [run[: gap.start()] for gap in _BREAK.finditer(run)]
    if not match["letter"]:
        numbers.append(run)
    numbers.reverse()
    number = next((n for n in numbers if _is_north_american(n) or _is_international(n)), None)
    number = number or next((n for n in numbers if _is_phone_by_context(match, n)), None)
    if not number:
        return None
    return match.span() if number == run else (match.start(), match.start() + len(number))


PHONE = Rule(
    label="phone",
    candidate=_CANDIDATE,
    locate=_locate,
    # A run may gain a group. One that is long enough may also gain an extension or a label.
    undecided=(
        rf"{_START}(?:{_RUN}[ .(/+-]{{0,5}}[0-9]{{0,15}}"
        rf"|{_ENOUGH_DIGITS}{_RUN}[ ,(-]{{0,2}}[A-Za-z]{{0,9}}\.? ?[0-9]{{0,6}})"
    ),
    cut_short=re.compile(
        rf"{_START}(?=\+[1-9](?:[ ()-]{{0,2}}[0-9]){{8,13}}\Z|{_NORTH_AMERICAN_START}[0-9]{{1,3}}\Z)"
        rf"(?P<value>{_RUN})\Z"
    ),
)
