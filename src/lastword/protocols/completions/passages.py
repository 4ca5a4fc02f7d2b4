"""Where a Completions body holds text."""

from collections.abc import Iterator, Mapping
from typing import Any

from lastword.protocols.openai.passages import OPTIONS
from lastword.protocols.passages import (
    Detokenize,
    Fields,
    Part,
    Passage,
    Path,
    Prose,
    passages_of,
    skipped,
)

_REST = Fields({**OPTIONS, **skipped("prompt", "add_special_tokens"), "suffix": Prose("suffix")})


def passages(body: Mapping[str, Any], detokenize: Detokenize) -> Iterator[Passage]:
    """Token ids are read as their text. If that is redacted, the text takes their place."""
    given = body["prompt"]
    prompts: list[tuple[Path, Any]] = [(("prompt",), given)]
    if isinstance(given, list) and not isinstance(given[0], int):
        prompts = [(("prompt", index), prompt) for index, prompt in enumerate(given)]
    for index, (path, prompt) in enumerate(prompts):
        text = prompt if isinstance(prompt, str) else detokenize(prompt)
        yield Passage(index, None, [Part(path, text)])
    yield from passages_of(0, ((), body, _REST))
