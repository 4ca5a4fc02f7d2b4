"""The sampling options, loop detection and the token limit, which every protocol reads alike."""

from typing import Annotated

from msgspec import Meta, Struct

from lastword.core.errors import RequestError
from lastword.core.repetition.settings import RepetitionSetting
from lastword.core.request import Sampling
from lastword.protocols.codec import Fraction, Temperature, TopK

Penalty = Annotated[float, Meta(ge=-2, le=2)]
TokenLimit = Annotated[int, Meta(le=2**31)]
"""Read it with `token_limit`, which explains why it may not be negative."""


class SamplingOptions(Struct, kw_only=True):
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: int | None = None
    repetition_detection: RepetitionSetting = None

    def sampling(self) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in Sampling.__struct_fields__})


SAMPLING_FIELDS = SamplingOptions.__struct_fields__


def token_limit(name: str, value: int | None, *, is_required: bool = False) -> int | None:
    """Some servers take -1 for no limit, so its senders are told what to send here."""
    if value is not None and value < 0:
        advice = (
            "give a large number, since this API requires it" if is_required else "leave it out"
        )
        raise RequestError(f"{name} cannot be negative: for no limit, {advice}", name)
    return value
