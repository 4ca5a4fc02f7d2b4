"""RoPE's frequencies, under each way of scaling them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lastword.core.errors import ModelError


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """One for each pair of rotated dimensions."""
    long_frequencies: tuple[float, ...]
    """For a sequence longer than `long_rope_after`, at every one of its positions."""
    amplitude: float = 1.0
    """Multiplies the cosines and sines. Configs call it `attention_factor`."""
    long_rope_after: int | None = None
    query_growth: float = 0.0
    """Queries are multiplied by 1 + query_growth * log(1 + position // original_context)."""
    original_context: int = 1


def read_rope(settings: Mapping[str, Any], head_size: int, context: int) -> Rope | None:
    """None if no dimension is rotated."""
    kind = settings.get("rope_type") or settings.get("type") or "default"
    given = {key: value for key, value in settings.items() if value is not None}
    try:
        size = int(head_size * given.get("partial_rotary_factor", 1))
        if kind == "proportional":
            # Frequencies are figured on the whole head, and the slower ones are then left out.
            base = float(given["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
            base[size // 2 :] = 0
            return _fixed(base / np.array(given.get("factor", 1), float))
        if not size:
            return None
        if size % 2 or not 0 < size <= head_size:
            raise ModelError("partial_rotary_factor must leave an even part of head_dim")
        base = float(given["rope_theta"]) ** -(np.arange(0, size, 2) / size)
        original = given.get("original_max_position_embeddings", context)
        # Older configs give LongRoPE other names, such as "su".
        match "longrope" if "long_factor" in given else kind:
            case "default":
                return _fixed(base)
            case "linear":
                return _fixed(base / np.array(given["factor"], float))
            case "llama3":
                low, high = given["low_freq_factor"], given["high_freq_factor"]
                kept = (original * base / (2 * math.pi) - low) / (high - low)
                return _fixed(_blend(base, given["factor"], kept))
            case "yarn":
                rope = _yarn(given, base, original, given.get("factor", context / original))
                growth = given.get("llama_4_scaling_beta", 0)
                return replace(rope, query_growth=float(growth), original_context=original)
            case "longrope":
                return _long_rope(given, base, original, given.get("factor", context / original))
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"the settings of the rope_type {kind!r} are unusable: {error}") from None
    raise ModelError(f"rope_type = {kind!r} is not supported")


def _fixed(frequencies: Any, amplitude: float = 1.0) -> Rope:
    return Rope(tuple(frequencies.tolist()), tuple(frequencies.tolist()), amplitude)


def _blend(base: Any, factor: float, kept: Any) -> Any:
    """Fast dimensions keep their frequency, and slow ones are stretched by the whole factor."""
    kept = np.clip(kept, 0, 1)
    return base * (kept + (1 - kept) / factor)


def _long_rope(given: Mapping[str, Any], base: Any, original: int, factor: float) -> Rope:
    usual = math.sqrt(1 + math.log(max(factor, 1), original))
    short, long = base / given["short_factor"], base / given["long_factor"]
    amplitude = given.get("attention_factor", usual)
    return Rope(tuple(short.tolist()), tuple(long.tolist()), amplitude, long_rope_after=original)


def _yarn(given: Mapping[str, Any], base: Any, original: int, factor: float) -> Rope:
    def dimension(turns: float) -> float:
        """The pair of dimensions that makes this many turns over the original context."""
        return len(base) * math.log(original / (turns * 2 * math.pi), given["rope_theta"])

    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low, high = dimension(given.get("beta_fast") or 32), dimension(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(base) - 1)
    kept = 1 - (np.arange(len(base)) - low) / (high - low or 0.001)
    mscale, mscale_all_dim = given.get("mscale"), given.get("mscale_all_dim")
    usual = amplitude(1)
    if mscale and mscale_all_dim:
        usual = amplitude(mscale) / amplitude(mscale_all_dim)
    return _fixed(_blend(base, factor, kept), given.get("attention_factor", usual))
