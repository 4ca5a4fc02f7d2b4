"""Fields that change a reply on some other server, and that nothing here reads.

A protocol lists those that a body sets in `Generation.foreign`. An upstream of the same protocol is
sent them, and any other model refuses them by name. Each has the values at which it does nothing,
since some clients send all their defaults.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

Neutral: TypeAlias = Mapping[str, tuple[Any, ...]]


def _unset(*names: str) -> Neutral:
    return dict.fromkeys(names, ())


_STEERING: Neutral = {
    # llama-server
    **_unset("lora", "samplers", "image_data"),
    **dict.fromkeys(("dynatemp_range", "xtc_probability", "dry_multiplier", "min_keep"), (0,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (0, -1)),
    **dict.fromkeys(("n_indent", "top_a"), (0,)),
    "adaptive_target": (-1,),
    "tfs_z": (1,),
    # vLLM and SGLang
    **_unset("vllm_xargs", "logits_processors", "watermarking"),
    **_unset("lora_path", "regex", "ebnf", "stop_regex", "no_stop_trim", "custom_logit_processor"),
    "no_repeat_ngram_size": (0,),
    # Ollama's own API
    **_unset("options", "think"),
    "format": ("text",),
    "num_predict": (-1,),
    # OpenAI
    **_unset("moderation"),
}

OTHER_SERVERS: Neutral = {
    **_STEERING,
    **dict.fromkeys(("best_of", "length_penalty", "typical_p", "repeat_penalty"), (1,)),
    **dict.fromkeys(("mirostat", "n_probs", "use_beam_search"), (0,)),
    "n_predict": (-1,),
    "skip_special_tokens": (True,),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek"),
    **_unset("suffix", "reasoning_budget_message"),
    **_unset("audio", "web_search_options", "documents"),
    **_unset("chat_template", "truncate_prompt_tokens", "prompt_embeds"),
    **_unset("prompt_logprobs", "logprob_token_ids"),
    **_unset("return_tokens_as_token_ids", "return_prompt_text"),
    **_unset("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    **_unset("grammar", "json_schema", "bad_words", "allowed_token_ids"),
}

CHAT_ONLY: Neutral = {
    "n": (1,),
    "min_tokens": (0,),
    **_unset("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos"),
    **_unset("response_format", "structured_outputs", "max_completion_tokens"),
    **_unset("reasoning_effort", "thinking_token_budget", "continue_final_message"),
}
"""Chat's fields that Messages and Responses lack, or spell another way."""

RETRIEVAL: Neutral = {
    **dict.fromkeys(("normalize", "normalized", "use_activation", "activation"), (True,)),
    **dict.fromkeys(("embedding_type", "output_dtype"), ("float", ["float"])),
    **dict.fromkeys(("truncation_side", "truncation_direction"), ("right", "Right")),
    "embed_dtype": ("float32",),
    "embd_normalize": (2,),
    "endianness": ("native", "little"),
    "rank_fields": (["text"],),
    **_unset("task", "late_chunking", "return_multivector", "output_dimension", "instruction"),
    **_unset("max_chunks_per_doc", "max_tokens_per_query", "raw_scores", "chat_template_kwargs"),
}
"""The same, for embeddings and reranking."""

ORDINARY_OUTPUT = frozenset({*_STEERING, *CHAT_ONLY, "context_management"})
"""These change what the model writes, but add nothing to a reply that a detector cannot read."""

_SET_EITHER_WAY = ("think",)
"""Switches whose default is the model's, so that false also asks for something."""


def fields_set(body: Mapping[str, Any], fields: Neutral) -> list[str]:
    return [name for name in body if name in fields and _is_set(name, body[name], fields[name])]


def _is_set(name: str, value: Any, neutral: tuple[Any, ...]) -> bool:
    """False leaves a switch off, unless its neutral value is true. Zero is a number like any other."""
    if value is False:
        return True in neutral or name in _SET_EITHER_WAY
    return value not in (None, "", [], {}, *neutral)
