"""Lark terminals for the JSON numbers in a range, with and without an exponent.

A positive number is 0.DIGITS times ten to the power of its *magnitude*: 314.1 has the digits 3141
and the magnitude 3, and 0.05 has the digit 5 and the magnitude -1. An exponent adds to the
magnitude of its mantissa. A number is above a bound if its magnitude is greater, or if the two are
equal and its digits come later. Each of those is a regular expression once the mantissa's own
magnitude is fixed, so there is one alternative for each of the magnitudes in `_MANTISSAS`.

An integer never has a decimal point. Once it had written `4.`, a model that meant 4.5 could only be
pushed on to `4.5e1`, and many parsers refuse `4.0` for an integer.
"""

from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from lastword.engine.grammar.characters import either, intersection, literal, numerals

_MANTISSAS = range(-5, 10)
"""From 0.000001 to 999999999."""
_LEAST_EXPONENT, _MOST_EXPONENT = -330, 308
_MOST_DIGITS = 60
"""Numbers that agree with a bound for longer than this are left out, to keep the expression small."""
_DIGIT = "[0-9]"
_NOT_ZERO = "[0.]*[1-9].*"
_WHOLE = f"(?:0|[1-9]{_DIGIT}*)"
_FRACTION = rf"(?:\.{_DIGIT}+)?"


class Bound(NamedTuple):
    value: Decimal
    inclusive: bool


def decimal_of(number: float) -> Decimal:
    """The number as the schema wrote it: 0.1, not the float that is nearest to that."""
    return Decimal(repr(number))


@lru_cache(maxsize=1024)
def range_terminal(low: Bound | None, high: Bound | None, decimals: int | None) -> str | None:
    """None if the range is empty. `decimals` limits the digits after the point; 0 is an integer."""
    shape = f"/{_shape(decimals)}/"
    if low is None and high is None:
        return f'"-"? {shape}'
    if _is_empty(low, high, decimals):
        return None
    options = []
    has_positives = high is None or high.value > 0
    has_negatives = low is None or low.value < 0
    if has_positives:
        options.append(_magnitudes(low, high, shape))
    if has_negatives:
        options.append(f'"-" {_magnitudes(_negated(high), _negated(low), shape)}')
    if _admits(low, high, Decimal(0)):
        sign = '"-"? ' if has_negatives else ""
        options.append(rf"{sign}(/0(?:\.0+)?(?:[eE].*)?/ & {shape})")
    return " | ".join(options)


def listed_regex(numbers: list[float]) -> str:
    """For an `enum`: each number in its plain and its scientific spellings."""
    has_fractions = any(isinstance(number, float) for number in numbers)
    options = []
    for number in map(decimal_of, numbers):
        sign = "-" if number < 0 else ""
        whole, _, fraction = f"{number.copy_abs():f}".partition(".")
        if not has_fractions:
            options.append(sign + whole)
        else:
            options.append(sign + _with_zeros(whole, fraction.rstrip("0")))
        if not number:
            continue
        digits, magnitude = _digits_and_magnitude(number)
        if has_fractions:
            mantissa, exponent = _with_zeros(digits[0], digits[1:]), magnitude - 1
            options.append(sign + mantissa + _exponents(exponent, exponent))
        elif (zeros := magnitude - len(digits)) >= 3:
            options.append(sign + digits + _exponents(zeros, zeros))
    return either(options)


def _with_zeros(whole: str, fraction: str) -> str:
    return f"{literal(f'{whole}.{fraction}')}0*" if fraction else rf"{whole}(?:\.0+)?"


def _negated(bound: Bound | None) -> Bound | None:
    return bound and Bound(bound.value.copy_negate(), bound.inclusive)


def _admits(low: Bound | None, high: Bound | None, number: Decimal) -> bool:
    above = low is None or number > low.value or (low.inclusive and number == low.value)
    below = high is None or number < high.value or (high.inclusive and number == high.value)
    return above and below


def _is_empty(low: Bound | None, high: Bound | None, decimals: int | None) -> bool:
    if low is None or high is None:
        return False
    if decimals is None:
        return low.value >= high.value and not _admits(low, high, low.value)
    numerator, denominator = low.value.as_integer_ratio()
    steps = numerator * 10**decimals // denominator
    nearest = (Decimal(f"{count}e-{decimals}") for count in (steps, steps + 1))
    return not any(_admits(low, high, number) for number in nearest)


def _shape(decimals: int | None) -> str:
    """Any number without a sign, with at most so many decimals."""
    if decimals is None:
        return f"{_WHOLE}{_FRACTION}(?:{_exponents(_LEAST_EXPONENT, _MOST_EXPONENT)})?"
    if decimals == 0:
        return f"{_WHOLE}(?:{_exponents(0, _MOST_EXPONENT)})?"
    options = [rf"(?:\.{_DIGIT}{{1,{decimals}}}0*)?"]
    for written in range(18):
        fraction = rf"\.{_DIGIT}{{{written}}}0*" if written else r"(?:\.0+)?"
        options.append(fraction + _exponents(written - decimals, _MOST_EXPONENT))
    return _WHOLE + either(options)


def _magnitudes(low: Bound | None, high: Bound | None, shape: str) -> str:
    """The positive numbers in a range whose upper end is positive."""
    conditions = [_beyond(low, above=True) if low and low.value > 0 else _NOT_ZERO]
    if high is not None:
        conditions.append(_beyond(high, above=False))
    return f"({' & '.join([shape, *(f'/{condition}/' for condition in conditions)])})"


def _beyond(bound: Bound, *, above: bool) -> str:
    """The positive numbers on one side of a positive bound."""
    digits, magnitude = _digits_and_magnitude(bound.value)
    options = (
        _plain_magnitudes(magnitude + 1, None) if above else _plain_magnitudes(None, magnitude - 1)
    )
    options += _compared(digits, magnitude, bound.inclusive, above=above)
    for own in _MANTISSAS:
        equal = magnitude - own
        (mantissa,) = _plain_magnitudes(own, own)
        exponents = (equal + 1, _MOST_EXPONENT) if above else (_LEAST_EXPONENT, equal - 1)
        options.append(mantissa + _exponents(*exponents))
        compared = _compared(digits, own, bound.inclusive, above=above)
        options.append(either(compared) + _exponents(equal, equal))
    return either(options)


def _digits_and_magnitude(number: Decimal) -> tuple[str, int]:
    digits = "".join(map(str, number.as_tuple().digits))
    return digits.rstrip("0"), number.adjusted() + 1


def _plain_magnitudes(least: int | None, most: int | None) -> list[str]:
    """Numbers with no exponent, whose magnitude is in a range."""
    options = []
    if most is None or most >= 1:
        fewest, longest = max(least or 1, 1) - 1, "" if most is None else most - 1
        options.append(f"[1-9]{_DIGIT}{{{fewest},{longest}}}{_FRACTION}")
    if least is None or least <= 0:
        fewest, longest = max(-most, 0) if most else 0, "" if least is None else -least
        options.append(rf"0\.0{{{fewest},{longest}}}[1-9]{_DIGIT}*")
    return options


def _compared(digits: str, magnitude: int, inclusive: bool, *, above: bool) -> list[str]:
    """Numbers with no exponent and of one magnitude, whose digits are on one side of these."""
    digits = digits.ljust(magnitude, "0")
    prefix = "" if magnitude > 0 else rf"0\.0{{{-magnitude}}}"
    options = []
    for index, digit in enumerate(digits[:_MOST_DIGITS]):
        may_end_here = index >= max(magnitude, 1)
        if may_end_here and not above:
            options.append(prefix)
        if index == magnitude > 0:
            prefix += r"\."
        low, high = (int(digit) + 1, 9) if above else (0 if index else 1, int(digit) - 1)
        if low <= high:
            options.append(f"{prefix}[{low}-{high}]{_any_digits(index + 1, magnitude)}")
        prefix += digit
    if len(digits) > _MOST_DIGITS:
        return options
    at_point = len(digits) == magnitude
    if inclusive:
        options.append(prefix + (r"(?:\.0+)?" if at_point else "0*"))
    if above:
        options.append(prefix + (r"\." if at_point else "") + f"0*[1-9]{_DIGIT}*")
    return options


def _any_digits(written: int, magnitude: int) -> str:
    """The rest of a number of which so many digits are written."""
    if written > magnitude:
        return f"{_DIGIT}*"
    return f"{_DIGIT}{{{magnitude - written}}}{_FRACTION}"


@lru_cache(maxsize=1024)
def _exponents(least: int, most: int) -> str:
    """Exponents of up to three digits, which may start with zeros."""
    options = []
    for sign, wanted in ((r"\+?", (max(least, 0), most)), ("-", (max(-most, 0), -least))):
        for width in (1, 2, 3):
            if fitting := intersection((wanted,), ((0, 10**width - 1),)):
                options.append(sign + numerals(fitting, width, 10))
    return f"[eE]{either(options)}"
