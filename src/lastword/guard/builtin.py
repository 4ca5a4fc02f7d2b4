"""The patterns of `pii` and `secrets`. Every repeat is bounded, so each has a longest match."""

import ipaddress
import re
from collections.abc import Callable, Collection

from lastword.guard.patterns import Family, Pattern

_LETTERS = "A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0370-\u052f"
_LOCAL = f"{_LETTERS}0-9._%+-"
_GAP = "[ \u00a0-]"
_START, _END = "(?<![0-9A-Za-z])", "(?![0-9A-Za-z])"


def _valid_prefix(valid: Callable[[str], bool]) -> Callable[[str], int]:
    """Whatever follows a number, such as a card's expiry, may look like one more group of it."""

    def length(candidate: str) -> int:
        ends = [gap.start() for gap in re.finditer(_GAP, candidate)] + [len(candidate)]
        return next((e for e in reversed(ends) if valid(re.sub(_GAP, "", candidate[:e]))), 0)

    return length


def _is_card(digits: str) -> bool:
    doubled = (sum(divmod(int(d) * (1 + i % 2), 10)) for i, d in enumerate(reversed(digits)))
    return 13 <= len(digits) <= 19 and sum(doubled) % 10 == 0


def _is_iban(code: str) -> bool:
    number = "".join(str(int(character, 36)) for character in code[4:] + code[:4])
    return 15 <= len(code) <= 34 and int(number) % 97 == 1


def _address_length(candidate: str) -> int:
    try:
        ipaddress.ip_address(candidate)
    except ValueError:
        return 0
    # Code is full of `::2` and `a::b`.
    return (
        len(candidate)
        if "." in candidate or len(re.findall(r"\w+", candidate)) >= 3 or len(candidate) > 6
        else 0
    )


def _phone_length(candidate: str) -> int:
    return len(candidate) if 8 <= sum(map(str.isdigit, candidate)) <= 15 else 0


_PII = {
    "email": Pattern(
        "email",
        re.compile(
            rf"(?<![{_LOCAL}])[{_LOCAL}]{{1,64}}+@(?:[{_LETTERS}0-9-]{{1,40}}+\.){{1,4}}[{_LETTERS}]{{2,24}}"
        ),
        unfinished=re.compile(rf"(?<![{_LOCAL}])[{_LOCAL}]{{1,64}}+@[{_LETTERS}0-9.-]{{1,64}}\Z"),
    ),
    "phone": Pattern(
        "phone",
        re.compile(
            rf"{_START}(?:\+[1-9](?:[ .-]?\(?[0-9]\)?){{7,14}}"
            rf"|(?:1[ .-])?(?:\([2-9][0-9]{{2}}\) ?|[2-9][0-9]{{2}}[ .-])[0-9]{{3}}[ .-][0-9]{{4}}"
            rf"|0[1-9][0-9]{{1,3}} [0-9]{{3,4}} ?[0-9]{{3,4}}){_END}"
        ),
        _phone_length,
    ),
    "card": Pattern(
        "card",
        re.compile(
            rf"{_START}(?<![0-9]\.)[2-6][0-9]{{3}}(?:{_GAP}[0-9]{{6}}(?![0-9])|{_GAP}?[0-9]{{4}}){{1,3}}(?:{_GAP}?[0-9]{{1,5}})?(?![0-9])"
        ),
        _valid_prefix(_is_card),
        re.compile(rf"{_START}(?<![0-9]\.)[2-6][0-9]{{3}}(?:{_GAP}?[0-9]){{8,14}}{_GAP}?\Z"),
    ),
    "iban": Pattern(
        "iban",
        re.compile(
            rf"{_START}[A-Z]{{2}}[0-9]{{2}}(?:{_GAP}?[0-9A-Z]{{4}}){{2,7}}(?:{_GAP}?[0-9A-Z]{{1,3}})?{_END}"
        ),
        _valid_prefix(_is_iban),
        re.compile(rf"{_START}[A-Z]{{2}}[0-9]{{2}}(?:{_GAP}?[0-9A-Z]){{8,29}}{_GAP}?\Z"),
    ),
    "ip_address": Pattern(
        "ip_address",
        re.compile(
            rf"{_START}(?<![0-9]\.)(?:(?:[0-9]{{1,3}}\.){{3}}[0-9]{{1,3}}"
            rf"|(?:[0-9A-Fa-f]{{0,4}}:){{2,7}}[0-9A-Fa-f]{{1,4}}){_END}(?!\.[0-9])"
        ),
        _address_length,
    ),
}
_LONGEST_EMAIL, _LONGEST_NUMBER = 254, 66
_UNSPACED_BACKWARDS = re.compile(rf"[@:{_LOCAL}]*")
_NUMBER_BACKWARDS = re.compile("[0-9A-Z+(). \u00a0-]*")
_NUMBER_START = re.compile(r"[0-9+(]|[A-Z]{2}[0-9]")


def _run_start(backwards: re.Pattern[str], text: str, longest: int) -> int:
    """Where the text's last run of some characters starts, looking back `longest` at most."""
    run = backwards.match(text[: -longest - 1 : -1])
    return len(text) - (run.end() if run else 0)


def _hold_pii(text: str) -> int:
    hold = _run_start(_UNSPACED_BACKWARDS, text, _LONGEST_EMAIL)
    number = _NUMBER_START.search(text, _run_start(_NUMBER_BACKWARDS, text, _LONGEST_NUMBER))
    return min(hold, number.start()) if number else hold


def pii(entities: Collection[str] | None) -> Family:
    patterns = [pattern for name, pattern in _PII.items() if not entities or name in entities]
    return Family("pii", patterns, _hold_pii, re.compile("[0-9@]|:[0-9A-Fa-f:]"))


_KEYS = {
    # A key's prefix, the characters after it, and how few and how many there are.
    "aws_access_key": ("A[KS]IA", "0-9A-Z", 16, 16),
    "github_token": ("gh[pousr]_|github_pat_", "0-9A-Za-z_", 36, 255),
    "gitlab_token": ("glpat-", "0-9A-Za-z_-", 20, 255),
    "google_api_key": ("AIza", "0-9A-Za-z_-", 35, 35),
    "hugging_face_token": ("hf_", "0-9A-Za-z", 30, 64),
    "npm_token": ("npm_", "0-9A-Za-z", 36, 36),
    "slack_token": ("xox[abeprs]-", "0-9A-Za-z-", 20, 255),
    "stripe_key": ("[sr]k_(?:live|test)_", "0-9A-Za-z", 16, 255),
    "api_key": ("sk-", "0-9A-Za-z_-", 20, 255),
    "jwt": (r"eyJ(?=[0-9A-Za-z_-]{8,500}+(?:\.eyJ|\Z))", "0-9A-Za-z_.-", 30, 4000),
}
_BEGIN = "-----BEGIN "
_LONGEST_PEM = 8000
_PEM = rf"{_BEGIN}[A-Z ]{{0,24}}PRIVATE KEY(?: BLOCK)?-----"
_PEM_END = r"-----END [A-Z ]{1,44}-----"
_PEM_BODY = rf"(?:(?!-----END )[\s\S]){{0,{_LONGEST_PEM}}}+"
_KEY_START = re.compile("|".join(prefix.partition("(?=")[0] for prefix, *_ in _KEYS.values()))
_KEY_BACKWARDS = re.compile("[0-9A-Za-z_.-]*")
_OPEN_PEM = re.compile(
    rf"{_PEM}{_PEM_BODY}(?:-----END [A-Z ]{{0,44}}-{{0,4}})?\Z|{_BEGIN}[A-Z ]{{0,44}}-{{0,4}}\Z"
)
_LONGEST_PREFIX = 11


def _hold_secrets(text: str) -> int:
    run = _run_start(_KEY_BACKWARDS, text, 4100)
    key = _KEY_START.search(text, run)
    hold = min(key.start() if key else len(text), max(run, len(text) - _LONGEST_PREFIX))
    pem = _BEGIN in text and _OPEN_PEM.search(text, max(0, len(text) - _LONGEST_PEM - 200))
    return min(hold, pem.start()) if pem else hold


SECRETS = Family(
    "secrets",
    [
        *(
            Pattern(
                label,
                re.compile(f"{_START}(?:{prefix})[{body}]{{{least},{most}}}"),
                unfinished=re.compile(rf"{_START}(?:{prefix})[{body}]{{8,{least}}}\Z"),
            )
            for label, (prefix, body, least, most) in _KEYS.items()
        ),
        Pattern("private_key", re.compile(f"{_PEM}{_PEM_BODY}(?:{_PEM_END})?")),
    ],
    _hold_secrets,
    re.compile(f"{_KEY_START.pattern}|{_BEGIN}"),
)
