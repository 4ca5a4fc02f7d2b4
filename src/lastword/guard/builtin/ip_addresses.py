"""IP addresses that could be someone's, told from versions, section numbers and code."""

import re
from ipaddress import IPv4Address, IPv6Address

from lastword.guard.builtin.context import text_before, vocabulary, words_before
from lastword.guard.builtin.scanner import END, START, Rule, Span

_DOTTED = r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}"
_HEX = "[0-9A-Fa-f]"

_NETWORK_WORDS = vocabulary(
    "ip ips ipv addr address addresses host hostname server client dns nameserver resolver gateway"
    " proxy peer remote inet ping ssh curl connect connection forwarded http https tcp udp"
)
_NUMBERING_WORDS = vocabulary(
    "v ver version versions release build firmware revision rev section sections sec subsection"
    " chapter clause paragraph article appendix annex table figure item step rule oid"
)
_NUMBERING_LINKS = vocabulary("is was to and or number")
# A requirement, a file name or a user agent joins a version to a name: `a==1.2.3.4`, `a/1.2.3.4`.
_VERSION_JOINT = re.compile(r"(?:[=~<>!]=|§ ?|[A-Za-z]-|[A-Z][a-z]+/)\Z")
_NUMBER_OR_LINE_BREAK = re.compile(r"[0-9\n][^A-Za-z]*\Z")
_SMALL_PART = 32
_LARGEST_VERSION = 150


def _is_named(match: re.Match[str]) -> bool:
    return not _NETWORK_WORDS.isdisjoint(words_before(match)[-4:])


def _follows_numbering_word(match: re.Match[str]) -> bool:
    """In "Step 2: 10.0.0.5", the word already has its number."""
    words = [word for word in words_before(match) if word not in _NUMBERING_LINKS]
    is_adjacent = not _NUMBER_OR_LINE_BREAK.search(text_before(match))
    return bool(words) and words[-1] in _NUMBERING_WORDS and is_adjacent


def _is_nobodys(address: IPv4Address) -> bool:
    """These mean the same on every machine. Netmasks are in the reserved block."""
    is_this_network = address.packed[0] == 0
    return is_this_network or address.is_loopback or address.is_multicast or address.is_reserved


def _locate_v4(match: re.Match[str]) -> Span | None:
    try:
        address = IPv4Address(match[0])
    except ValueError:
        return None
    parts = address.packed
    is_numbering = parts[0] <= _LARGEST_VERSION and _follows_numbering_word(match)
    if is_numbering or _is_nobodys(address):
        return None
    # The last part of a version may be a build number. Private networks start with 10.
    has_small_parts = max(parts[:3]) < _SMALL_PART and parts[0] != 10
    could_be_version = (
        has_small_parts or parts.endswith(b"\0\0") or _VERSION_JOINT.search(text_before(match))
    )
    if could_be_version and not (match["port"] or _is_named(match)):
        return None
    return match.span()


_ASSIGNED_PREFIX = re.compile(f"(?i)(?:[23]{_HEX}{{3}}|f[cd]{_HEX}{{2}}|fe80):")


def _locate_v6(match: re.Match[str]) -> Span | None:
    try:
        address = IPv6Address(match[0])
    except ValueError:
        return None
    if address.ipv4_mapped:
        return None if _is_nobodys(address.ipv4_mapped) else match.span()
    groups = [group for group in match[0].split(":") if group]
    # Names such as `dead::beef` have no digit, and fingerprints have only pairs of them.
    has_digit = any(character.isdigit() for character in match[0])
    if not has_digit or len(groups) < 2 or max(map(len, groups)) <= 2:
        return None
    could_be_slice = len(groups) == 2 and all(group.isdigit() for group in groups)
    is_assigned = _ASSIGNED_PREFIX.match(match[0]) and not could_be_slice
    return match.span() if is_assigned or len(groups) >= 5 else None


IPV4 = Rule(
    label="ip_address",
    candidate=re.compile(rf"{START}(?<![0-9]\.){_DOTTED}{END}(?!\.[0-9])(?=(?P<port>:[0-9])|)"),
    locate=_locate_v4,
    undecided=rf"{START}[0-9][0-9.]{{0,15}}:?",
)
IPV6 = Rule(
    label="ip_address",
    candidate=re.compile(
        rf"{START}(?:{_HEX}{{1,4}}+|:(?=:))(?::{_HEX}{{0,4}}){{1,7}}"
        rf"(?::{_DOTTED}|:{_HEX}{{1,4}}|(?<=:):){END}"
    ),
    locate=_locate_v6,
    undecided=rf"{START}{_HEX}{{0,4}}+:[0-9A-Fa-f:.]{{0,56}}",
)
