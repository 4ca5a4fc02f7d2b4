"""How a local model is run. The same names serve the library, the flags and the config file."""

from typing import Annotated

from msgspec import Meta, Struct

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"

Positive = Annotated[int, Meta(ge=1)]


class EngineSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """By default, the physical cores that this process may use."""
    max_batch: Annotated[int, Meta(ge=1, le=256)] = 64
    """Sequences that run at once."""
    kv_cache_mib: Positive | None = None
    """By default, a quarter of the memory. It is taken only as sequences need it."""
    prefix_cache_tokens: Annotated[int, Meta(ge=0)] = 8192
    """The cache of past prompts grows to this. It also keeps what running sequences have freed."""
    speculation: bool = True
    format: str | None = None
    chat_template: str | None = None
    """A file to use in place of the model's own template."""
    instruction_set: str | None = None
