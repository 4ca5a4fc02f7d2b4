"""Each ending in plain words, for the playground and the terminal.

A cause or a reason for emptiness is found by its value, and any other key of an ending by its name.
`{}` stands for the key's value; in a cause's sentence, for what was matched.
"""

import msgspec

from lastword.core.events import Ending, Json

SENTENCES = {
    "end_of_turn": "The model finished its reply.",
    "stop_token": "The model wrote the stop token {}.",
    "stop_sequence": "The reply was cut where the stop sequence {} begins.",
    "max_tokens": "The reply was cut off at the token limit.",
    "context_full": "The reply was cut off, because the conversation fills the model's context.",
    "repetition": "The reply was cut off, because the model kept repeating itself.",
    "guardrail": "A guardrail blocked the reply.",
    "error": "The reply failed.",
    "cancelled": "You stopped the reply.",
    # Why there is no answer.
    "reasoning_hit_limit": "Reasoning used up all the tokens, so there is no answer.",
    "reasoning_never_closed": "The model never left its reasoning, so there is no answer.",
    "stop_at_answer_start": "The stop came at the very start, so the answer is empty.",
    "control_tokens_only": "The model wrote only control tokens, so the answer is empty.",
    "call_cut_before_name": "A tool call was cut off before its name, so there is nothing to show.",
    # The other keys.
    "reasoning_looped": "The reasoning went into a loop, and was ended for that.",
    "unenforced": "These parts of the schema could not be enforced: {}.",
    "violations": "The reply breaks its schema: {}.",
    "upstream_reason": "The upstream's own word for the ending was {}.",
    "inferred": "The upstream said that it had finished, but it had used the whole limit.",
    "resumed": "A replica died in mid-reply, and another went on with it.",
    "usage_estimated": "The token counts are estimates.",
    "unchecked": "These detectors failed, so they have not checked the text: {}.",
}


def in_sentences(ending: Ending) -> str:
    fields: Json = msgspec.to_builtins(ending, enc_hook=lambda _: None)
    values: Json = {ending.cause: ending.matched, ending.empty_because or "": None, **fields}
    return " ".join(
        SENTENCES[key].format(_spelled(value)) for key, value in values.items() if key in SENTENCES
    )


def _spelled(value: object) -> str:
    match value:
        case list() | tuple():
            return ", ".join(map(_spelled, value))
        case {"keyword": keyword, "path": path}:
            return f"{keyword} at {path or 'the top'}"
        case _:
            return msgspec.json.encode(value).decode()
