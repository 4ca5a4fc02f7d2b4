"""Private keys in PEM or PGP armour.

A header line alone is not a key, since manuals and parsers name it. A key is a header that lines
of base64 follow. A little of anything may come between the lines, so a key is still covered whole
when it is quoted, indented, numbered or flattened onto one line.
"""

import re

from lastword.guard.builtin.scanner import Rule

HEADER_START = "-----BEGIN"

_NAME = "[A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
_HEADER = f"{HEADER_START} {_NAME}"
_FOOTER = f"-----END {_NAME}"
_BASE64 = "[0-9A-Za-z+/=]"
_OTHER = r"(?:(?!-----BEGIN|-----END)[\s\S])"
_LINE = f"{_BASE64}{{32,}}+"

# Fields such as `Proc-Type` or `Comment` may come before the first line. That line has a capital
# letter, which a checksum or a path in nearby prose usually lacks.
_FIELD = rf"\s{{1,24}}+[A-Z][A-Za-z-]{{2,15}}: (?:(?!\n){_OTHER}){{0,100}}+(?=\n)"
_FIELDS = f"(?:{_FIELD}){{0,6}}"
_FIRST_LINE = (
    rf"(?:\s{{0,24}}+(?=[A-Z]){_BASE64}{{16,}}+"
    rf"|{_OTHER}{{0,96}}?(?=[^A-Z\s]{{0,31}}[A-Z]){_LINE})"
)
_LINES = f"{_FIELDS}{_FIRST_LINE}(?:{_OTHER}{{1,96}}?{_LINE})*+"
# With no footer, a short last line is told from the first word of a sentence by what follows it.
_LAST_LINE = rf"\s{{1,24}}+{_BASE64}{{1,31}}+(?![ ,.][ A-Za-z])"
# Between a header and a footer, even short lines are a key if nothing else is on them.
_SHORT_LINES = rf"(?:[ \r]{{0,2}}\n[ \t]{{0,16}}+{_BASE64}{{1,31}}+){{1,4}}\s{{1,16}}+"

PRIVATE_KEY = Rule(
    label="private_key",
    candidate=re.compile(
        rf"{_HEADER}(?:(?>{_LINES})(?:{_OTHER}{{0,160}}+{_FOOTER}|{_LAST_LINE})?"
        rf"|{_SHORT_LINES}{_FOOTER})"
    ),
    undecided=(
        rf"{HEADER_START}(?:[A-Z0-9 ]{{0,44}}-{{0,4}}| {_NAME}(?:(?>{_LINES})|{_FIELDS})"
        rf"{_OTHER}{{0,240}}+(?:-----END[A-Z0-9 ]{{0,44}}-{{0,4}})?)"
    ),
    cut_short=re.compile(rf"(?P<value>{_HEADER}\s{{1,24}}{_BASE64}{{8,31}})\Z"),
)
