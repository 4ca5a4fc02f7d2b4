"""What the world's numbering plans, as `phonenumbers` records them, say about a number."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cache
from itertools import product
from typing import TypeAlias

Layout: TypeAlias = tuple[int, ...]
"""The number of digits in each group, without the leading 0 of a national number."""


class Standing(Enum):
    IMPOSSIBLE = auto()
    POSSIBLE = auto()
    """The length suits the country, though the range is unassigned, new or kept for fiction."""
    ASSIGNED = auto()


def standing(digits: str) -> Standing:
    """The digits start with a country code."""
    import phonenumbers

    try:
        number = phonenumbers.parse(f"+{digits}")
    except phonenumbers.NumberParseException:
        return Standing.IMPOSSIBLE
    length = phonenumbers.is_possible_number_with_reason(number)
    if length != phonenumbers.ValidationResult.IS_POSSIBLE:
        return Standing.IMPOSSIBLE
    return Standing.ASSIGNED if phonenumbers.is_valid_number(number) else Standing.POSSIBLE


def is_national_layout(groups: Sequence[str]) -> bool:
    """Whether some country groups a number that starts with these digits, after a 0, this way."""
    digits = "".join(groups)[1:]
    layout = (len(groups[0]) - 1, *map(len, groups[1:]))
    # People often split a long last group, as in 07700 900 123 for 07700 900123.
    joined = (*layout[:-2], sum(layout[-2:]))
    return any(
        option in _layouts() and _leading_digits(option).match(digits)
        for option in (layout, joined)
    )


@cache
def _leading_digits(layout: Layout) -> re.Pattern[str]:
    return re.compile("|".join(_layouts()[layout]))


@cache
def _layouts() -> dict[Layout, list[str]]:
    """For each layout, the patterns of the leading digits that some country uses it for."""
    from phonenumbers import SUPPORTED_REGIONS, PhoneMetadata

    layouts = defaultdict(list)
    for region in sorted(SUPPORTED_REGIONS):
        plan = PhoneMetadata.metadata_for_region(region)
        if not plan or plan.national_prefix != "0":
            continue
        for style in plan.number_format:
            leading = style.leading_digits_pattern[-1] if style.leading_digits_pattern else ""
            for layout in _layouts_of(style.pattern or ""):
                layouts[layout].append(leading)
    return dict(layouts)


def _layouts_of(pattern: str) -> Iterator[Layout]:
    r"""A plan writes a layout as a pattern, such as `(\d)(\d{3})(\d{3,4})`."""
    sizes = re.findall(r"\(\\d(?:\{(\d+)(?:,(\d+))?\})?\)", pattern)
    return product(*(range(int(least or 1), int(most or least or 1) + 1) for least, most in sizes))
