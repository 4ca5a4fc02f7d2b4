"""One choice's sampling rules: its settings, its penalties and its random keys."""

import hashlib
import math
from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from lastword.core.errors import ModelError
from lastword.core.request import Sampling
from lastword.runners.interface import Adjustment, Draw, Sampler

_FROM_CONFIG = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_POSITION_STRIDE = 0xD1B54A32D192ED03
_ATTEMPT_STRIDE = 0x8CB92BA72F3D8DD7


def defaults_from(generation_config: Mapping[str, Any]) -> Sampling:
    settings = {name: generation_config.get(name) for name in _FROM_CONFIG}
    if generation_config.get("do_sample") is False:
        settings["temperature"] = 0.0
    try:
        return msgspec.convert(settings, Sampling)
    except msgspec.ValidationError as error:
        raise ModelError(f"generation_config.json: {error}") from error


def with_defaults(asked: Sampling, defaults: Sampling) -> Sampling:
    given = {name: v for name, v in msgspec.structs.asdict(asked).items() if v is not None}
    return msgspec.structs.replace(defaults, **given)


class Chooser:
    """A draw depends on the seed, the choice and the position, and on nothing else in the batch."""

    def __init__(self, settings: Sampling, choice: int, prompt: Sequence[int]) -> None:
        self._sampler = Sampler(
            1.0 if settings.temperature is None else settings.temperature,
            max(settings.top_k or 0, 0),
            1.0 if settings.top_p is None else settings.top_p,
            settings.min_p or 0.0,
        )
        digest = hashlib.blake2b(f"{settings.seed} {choice}".encode(), digest_size=8).digest()
        self._key = int.from_bytes(digest)
        self._presence = settings.presence_penalty or 0.0
        self._frequency = settings.frequency_penalty or 0.0
        self._repetition = settings.repetition_penalty or 1.0
        self._added = dict(settings.logit_bias or {})
        self._counts: Counter[int] = Counter()
        self._seen = set(prompt) if self._repetition != 1 else set()
        self._repeated = array("i", self._seen)

    def note(self, token: int) -> None:
        self._key += _POSITION_STRIDE
        if self._presence or self._frequency:
            self._counts[token] += 1
            is_first = self._counts[token] == 1
            penalty = self._frequency + self._presence if is_first else self._frequency
            self._added[token] = self._added.get(token, 0.0) - penalty
        if self._repetition != 1 and token not in self._seen:
            self._seen.add(token)
            self._repeated.append(token)

    def draw(
        self,
        row: int,
        banned: Collection[int],
        attempt: int = 0,
        mask: bytes | None = None,
        *,
        ahead: int = 0,
    ) -> Draw:
        """For the next position, or one `ahead` of it. Penalties count only the tokens so far."""
        added = self._added | dict.fromkeys(banned, -math.inf) if banned else self._added
        adjustment = None
        if added or self._repeated:
            adjustment = Adjustment(self._repeated, self._repetition, added)
        key = (self._key + ahead * _POSITION_STRIDE + attempt * _ATTEMPT_STRIDE) % 2**63
        return Draw(row, self._sampler, key, adjustment, mask)

    def first_draws(self, rows: range, banned: Collection[int]) -> Iterator[Draw]:
        """For the next positions, as far as they are known: a penalty depends on what is drawn."""
        has_penalty = self._presence or self._frequency or self._repetition != 1
        for ahead, row in enumerate(rows[:1] if has_penalty else rows):
            yield self.draw(row, banned, ahead=ahead)
