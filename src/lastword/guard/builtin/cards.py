"""Payment card numbers.

One number in ten passes the Luhn check, so that is not enough. A number must also have the prefix
and length of a card network, or come after a word such as "card".
"""

import re
from itertools import pairwise

from lastword.guard.builtin.context import text_before, vocabulary, words_before
from lastword.guard.builtin.scanner import END, START, Rule, Span

_GAP = "(?: - | {1,2}|[.-])"
# Digits after a decimal point are a fraction, but a full stop after a word ends a sentence.
_START = rf"{START}(?<![0-9]\.)(?<![ (\[,=-]\.)"
_CANDIDATE = re.compile(
    rf"{_START}(?:[0-9]{{12,19}}+{END}(?!\.[0-9]{{2}}|\.[1-9])"
    rf"|[0-9]{{4,8}}+(?:{_GAP}[0-9]{{4,8}}+){{1,7}}+(?:{_GAP}[0-9]{{1,3}}{END})?)"
    r"(?=(?P<letter>[A-Za-z])|)"
)
_GROUP = re.compile("[0-9]+")
_DECIMAL = re.compile(r"(?:[0-9]+ +)?[0-9]+\.[0-9]++(?!\.)")
_GROUPS_BEFORE = re.compile(rf"{START}(?:[0-9]{{4}}{_GAP})+\Z")
_INSIDE_UUID = re.compile(r"[0-9A-Fa-f]{8}-(?:[0-9A-Fa-f]{4}-)*\Z")

_NETWORKS = {
    "Visa": "4(?:.{15}|.{18})",
    "Mastercard and Maestro": "(?:5.|2[2-7]).{14}",
    "American Express": "3[47].{13}",
    "Diners Club": "3(?:0[0-59]|[689].)(?:.{11}|.{13})",
    "JCB": "35.{14}",
    "Discover, RuPay and Elo": "(?:6.|8[12]).{14}",
    "UnionPay": "62.{15,17}",
}
_NETWORK = re.compile("|".join(_NETWORKS.values()))
# These are the lengths of the groups that cards are written in, a digit for each group.
_LAYOUT = re.compile("444[2-4]|4444[1-3]|46[45]|88|664")
# These are Unix times in fractions of a second, and dates such as 20240105123000.
_TIMESTAMP = re.compile("1(?:.{12,13}|.{15}|.{18})|20.*")
_CARD_WORDS = vocabulary(
    "card cards cc ccn pan credit debit creditcard cardnumber visa mastercard amex maestro jcb"
    " diners unionpay karte kreditkarte kartennummer carte tarjeta carta cartão карта карты"
)


def _passes_luhn(digits: str) -> bool:
    from stdnum import luhn

    return 12 <= len(digits) <= 19 and luhn.is_valid(digits)


def _is_network_card(digits: str) -> bool:
    return bool(_NETWORK.fullmatch(digits)) and _passes_luhn(digits)


def _is_series(groups: list[str]) -> bool:
    """Whether the groups are round numbers, or count up or down in even steps."""
    values = [int(group) for group in groups]
    steps = {b - a for a, b in pairwise(values)}
    are_round = all(value and value % 100 == 0 for value in values)
    return len(values) >= 3 and (are_round or (len(steps) == 1 and steps != {0}))


def _is_list(neighbours: list[str]) -> bool:
    """One neighbouring group may be a year or an expiry date, and four may be another card."""
    long_groups = [group for group in neighbours if len(group) >= 4]
    return len(long_groups) >= 2 and not _is_network_card("".join(neighbours))


def _stands_apart(match: re.Match[str], groups: list[str], count: int) -> bool:
    """Whether the first `count` groups are a number of their own, and not a part of a list."""
    if count == 1:
        # Random 64-bit integers have 19 digits, and one in eight of them starts with Visa's 4.
        return len(groups[0]) < 19 or groups[0].startswith("62")
    if not _LAYOUT.fullmatch("".join(str(len(group)) for group in groups[:count])):
        return False
    before = text_before(match)
    run = _GROUPS_BEFORE.search(before)
    earlier = _GROUP.findall(run[0]) if run else []
    return not (
        _is_list(earlier[-4:])
        or _is_list(groups[count : count + 4])
        or _is_series(groups[:count])
        or _INSIDE_UUID.search(before)
    )


def _locate(match: re.Match[str]) -> Span | None:
    """Whatever follows a card, such as its expiry date, may look like one more group of it."""
    found = list(_GROUP.finditer(match.string, *match.span()))
    groups = [group[0] for group in found]
    if _DECIMAL.match(match[0]):
        return None
    is_named = not _CARD_WORDS.isdisjoint(words_before(match))
    most = len(groups) - 1 if match["letter"] else len(groups)
    for count in range(min(most, 5), 0, -1):
        digits = "".join(groups[:count])
        if is_named:
            is_card = _passes_luhn(digits) and not _TIMESTAMP.fullmatch(digits)
        else:
            is_card = _is_network_card(digits) and _stands_apart(match, groups, count)
        if is_card:
            return match.start(), found[count - 1].end()
    return None


CARD = Rule(
    label="card",
    candidate=_CANDIDATE,
    locate=_locate,
    undecided=rf"{_START}[0-9]{{4,19}}+(?:{_GAP}[0-9]{{1,8}}+){{0,8}}[ .-]{{0,3}}",
    cut_short=re.compile(
        rf"{_START}(?P<value>(?:2[2-7]|[3-6][0-9])[0-9]{{2}}"
        rf"(?:[0-9]{{8,14}}|(?=(?:{_GAP}?[0-9]){{8,14}}{_GAP}?\Z)(?:{_GAP}[0-9]{{1,8}}+){{1,4}}))"
        rf"{_GAP}?\Z"
    ),
)
