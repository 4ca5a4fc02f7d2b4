"""The `secrets` detector: keys with a known prefix, and secrets known by what comes before them."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from lastword.guard.builtin.private_keys import HEADER_START, PRIVATE_KEY
from lastword.guard.builtin.scanner import START, Rule, RuleSet, Span, whole_match

_ALPHANUMERIC = "[0-9A-Za-z]"
_BASE64_URL = "[0-9A-Za-z_-]"
_LONGEST_KEY = 512


def _unless_words(match: re.Match[str]) -> Span | None:
    """A name such as `sk-learn-is-a-library` is made of short words, and a key is not."""
    parts = re.split("[_-]", match[0])
    are_words = all(
        len(part) <= 6 or (len(part) < 20 and part.isalpha() and part[1:].islower())
        for part in parts
    )
    return None if are_words else match.span()


@dataclass(frozen=True)
class _Key:
    label: str
    prefix: str
    character: str
    fewest: int
    most: int = _LONGEST_KEY
    locate: Callable[[re.Match[str]], Span | None] = whole_match

    def rule(self) -> Rule:
        start = f"{START}(?:{self.prefix}){self.character}"
        return Rule(
            label=self.label,
            candidate=re.compile(f"{start}{{{self.fewest},{self.most}}}"),
            locate=self.locate,
            undecided=f"{start}{{0,{self.most}}}+",
            cut_short=re.compile(rf"(?P<value>{start}{{8,{self.fewest}}})\Z"),
        )


_KEYS = (
    _Key("aws_access_key", "AKIA|ASIA", "[0-9A-Z]", 16, 16),
    _Key("github_token", "gh[pousr]_|github_pat_", "[0-9A-Za-z_]", 36, locate=_unless_words),
    _Key("gitlab_token", "glpat-", _BASE64_URL, 20),
    _Key("google_api_key", "AIza", _BASE64_URL, 35, 35),
    _Key("hugging_face_token", "hf_", _ALPHANUMERIC, 30),
    _Key("npm_token", "npm_", _ALPHANUMERIC, 36),
    _Key("slack_token", "xox[abeprs]-", "[0-9A-Za-z-]", 20),
    _Key("stripe_key", "[sr]k_(?:live|test)_", _ALPHANUMERIC, 16),
    _Key("api_key", "sk-", _BASE64_URL, 20, locate=_unless_words),
)

# A token's header and claims are both JSON objects, and `{"` in base64 starts with `eyJ`.
_JWT_HEADER = f"{START}eyJ{_BASE64_URL}{{8,1024}}+"
_JWT = Rule(
    label="jwt",
    candidate=re.compile(rf"{_JWT_HEADER}\.eyJ{_BASE64_URL}{{4,}}+(?:\.{_BASE64_URL}++)?"),
    undecided=rf"{START}eyJ{_BASE64_URL}{{0,1024}}+(?:\.{_BASE64_URL}*+){{0,2}}",
    cut_short=re.compile(rf"(?P<value>{_JWT_HEADER}(?:\.{_BASE64_URL}{{0,6}})?)\Z"),
)

# An AWS secret key has no prefix, so it is known by its name: `aws_secret_access_key = `,
# `"SecretAccessKey": "` or "the secret key is ". The AWS command line prompts with "[None]: ".
_SECRET = "[Ss]ecret|SECRET"
_PUNCTUATION = "[^0-9A-Za-z/+]"
_AWS_NAME = f"(?:{_SECRET})(?:{_PUNCTUATION}{{0,8}}+(?i:access|key|is|none|value)){{0,4}}"
_AWS_VALUE = f"{_AWS_NAME}{_PUNCTUATION}{{1,16}}+(?P<value>[0-9A-Za-z/+]"


def _locate_aws_secret(match: re.Match[str]) -> Span | None:
    """A commit's hash is also 40 characters long, but has letters of one case only."""
    is_hash = re.fullmatch("[0-9a-f]+", match["value"])
    return None if is_hash else match.span("value")


_AWS_SECRET_KEY = Rule(
    label="aws_secret_key",
    candidate=re.compile(f"{_AWS_VALUE}{{40,128}})"),
    locate=_locate_aws_secret,
    undecided=f"{_AWS_NAME}{_PUNCTUATION}{{0,16}}+[0-9A-Za-z/+]{{0,128}}+",
    cut_short=re.compile(rf"{_AWS_VALUE}{{20,39}})\Z"),
)

# Percent escapes are already decoded, so a user's name may hold `@`, and a password nearly
# anything. Digits and then a path are a port, and `git@host:` is followed by a repository.
_URL_USER = r'://(?!git@)[^\s:/?#"\[]{0,128}+'
_NOT_A_PORT = r"(?![0-9]{1,5}[/?#,')])"
_URL_REST = r'[^\s"`]'
_HOST = re.compile(r"@(?:[\w-]+(?:\.[\w-]+)+(?::[0-9]+)?|[\w-]+:[0-9]+|localhost)(?:[/?,;')]|\Z)")
_PLACEHOLDER = re.compile(r"\$?\{.*\}|\$[A-Z_]+|\$\(.*\)|<.*>|\[.*\]|%(?:\(\w+\))?s|[*.]*")
# Manuals show the form of a URL this way. With any other user, "password" may be a real one.
_TEMPLATE = re.compile("(?i)://user(?:name)?:pass(?:word)?@")


def _locate_url_password(match: re.Match[str]) -> Span | None:
    """The password ends at the first `@` that is plainly before a host, or else at the last."""
    rest = match["rest"]
    host = _HOST.search(rest)
    length = host.start() if host else rest.rfind("@")
    if length <= 0 or _PLACEHOLDER.fullmatch(rest[:length]):
        return None
    if _TEMPLATE.fullmatch(match.string, match.start(), match.start("rest") + length + 1):
        return None
    return match.start("rest"), match.start("rest") + length


_URL_PASSWORD = Rule(
    label="url_password",
    candidate=re.compile(f"{_URL_USER}:{_NOT_A_PORT}(?P<rest>{_URL_REST}{{1,{_LONGEST_KEY}}})"),
    locate=_locate_url_password,
    undecided=f"{_URL_USER}(?::{_NOT_A_PORT}{_URL_REST}{{0,{_LONGEST_KEY}}}+)?",
    cut_short=re.compile(rf'{_URL_USER}:(?![0-9${{<])(?P<value>[^\s"`@/]{{4,128}})\Z'),
)

SECRET_RULES = RuleSet(
    "secrets",
    [*(key.rule() for key in _KEYS), _JWT, _AWS_SECRET_KEY, _URL_PASSWORD, PRIVATE_KEY],
    trigger="|".join([*(key.prefix for key in _KEYS), "eyJ", _SECRET, "://", HEADER_START]),
    word_characters="0-9A-Za-z_:/-",
    longest_word=len("github_pat_"),
)
