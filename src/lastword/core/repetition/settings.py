"""`repetition_detection`, as a request or a model's settings give it, and the rule that it means."""

from typing import Annotated, NamedTuple, TypeAlias

from msgspec import Meta, Struct

_LEAST_CHARACTERS = 64
"""Any shorter run is found in indentation and in the rules of tables."""
_LONGEST_CYCLE = 16_384
_TOKEN_CHARACTERS = 4
_LONG_TOKEN_CHARACTERS = 8

_Count = Annotated[int, Meta(ge=0, le=2**31)]


class Rule(NamedTuple):
    """A loop is a run of one cycle that is at least this long, and repeats at least this often."""

    min_characters: int = 3000
    min_repeats: int = 4
    max_cycle_characters: int = 4000
    spares_expected: bool = True
    """A run may also be as long as the request gives reason for."""


class RepetitionDetection(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    min_characters: Annotated[int, Meta(ge=_LEAST_CHARACTERS, le=2**31)] | None = None
    min_repeats: Annotated[int, Meta(ge=2, le=2**31)] | None = None
    max_cycle_characters: Annotated[int, Meta(ge=1, le=_LONGEST_CYCLE)] | None = None

    # vLLM's form, whose sizes are in tokens.
    max_pattern_size: _Count | None = None
    min_pattern_size: _Count | None = None
    min_count: _Count | None = None

    def __post_init__(self) -> None:
        if not self.is_in_tokens:
            return
        if self.min_characters or self.min_repeats or self.max_cycle_characters:
            raise ValueError("give sizes either in characters or as pattern sizes, not both")
        if (self.min_pattern_size or 0) > (self.max_pattern_size or 0):
            raise ValueError("min_pattern_size is greater than max_pattern_size")
        if self.max_pattern_size and (self.min_count or 0) < 2:
            raise ValueError("min_count must be at least 2")

    @property
    def is_in_tokens(self) -> bool:
        return (self.max_pattern_size, self.min_pattern_size, self.min_count) != (None, None, None)


RepetitionSetting: TypeAlias = RepetitionDetection | bool | None
"""None leaves it to the model's setting, and that to the default, which is on."""

_DEFAULT = Rule()


def rule_of(setting: RepetitionSetting) -> Rule | None:
    """None if detection is off."""
    if not isinstance(setting, RepetitionDetection):
        return None if setting is False else _DEFAULT
    if not setting.is_in_tokens:
        return Rule(
            setting.min_characters or _DEFAULT.min_characters,
            setting.min_repeats or _DEFAULT.min_repeats,
            setting.max_cycle_characters or _DEFAULT.max_cycle_characters,
        )
    if not (setting.max_pattern_size and setting.min_count):
        return None
    least_tokens = (setting.min_pattern_size or 1) * setting.min_count
    return Rule(
        max(least_tokens * _TOKEN_CHARACTERS, _LEAST_CHARACTERS),
        setting.min_count,
        min(setting.max_pattern_size * _LONG_TOKEN_CHARACTERS, _LONGEST_CYCLE),
        spares_expected=False,
    )
