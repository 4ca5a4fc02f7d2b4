"""What vLLM, llama-server, Ollama and LiteLLM call the things that have another name here.

None of these names is accepted as an alias, since the meanings differ in their details. They are
known only so that an error can say what to write instead.
"""

from typing import NamedTuple


class _Setting(NamedTuple):
    theirs: str
    """Flags and config keys, separated by spaces, without leading dashes and with underscores."""
    flag: str | None
    key: str | None
    """In the config file."""


def _plain(ours: str, theirs: str) -> _Setting:
    return _Setting(theirs, f"--{ours.replace('_', '-')}", ours)


_SETTINGS = (
    _Setting("model m hf hf_repo hff hf_file", "the MODEL argument", "source"),
    _Setting("alias a", "--served-model-name", "the name in [models.NAME]"),
    _plain("max_context", "max_model_len ctx_size c num_ctx"),
    _plain("max_batch", "max_num_seqs parallel np"),
    _plain("kv_cache_mib", "gpu_memory_utilization kv_cache_memory_bytes"),
    _plain("threads", "t num_thread"),
    _plain("device", "n_gpu_layers gpu_layers ngl main_gpu mg num_gpu device_ids"),
    _plain("precision", "quantization q dtype"),
    _plain("draft", "speculative_config sc spec_model spec_draft_model model_draft md"),
    _plain("adapter", "lora lora_modules enable_lora"),
    _plain("chat_template", "chat_template_file"),
    _plain("temperature", "temp"),
    _plain("repetition_penalty", "repeat_penalty"),
    _plain("workers", "api_server_count num_workers"),
    _Setting("api_base", "--upstream", "upstream"),
    _Setting("allowed_origins cors_origins", "--allow-origin", "allowed_origins"),
    _Setting("ssl_certfile ssl_cert_file", "--tls-cert", "tls.cert_path"),
    _Setting("ssl_keyfile ssl_key_file", "--tls-key", "tls.key_path"),
    _Setting("log_jsonl", "--log-format json", 'log_format = "json"'),
    _Setting("master_key", "--api-key", "api_keys_env"),
    _Setting("api_key", "--api-key", "api_keys_env for callers, and api_key_env for an upstream"),
    _Setting("api_key_file", None, "key_file in [keys.NAME]"),
    _Setting("sleep_idle_seconds keepalive keep_alive", None, "idle_seconds"),
    _Setting("cache_ram cram", None, "prefix_cache_tokens"),
    _Setting("max_logprobs", None, "top_logprobs in [limits]"),
    _Setting("max_num_queued_reqs", None, "waiting_requests in [limits]"),
    _Setting("model_list", None, "a [models.NAME] table for each model"),
    _Setting("fallbacks", None, "fallback"),
    _Setting("rpm_limit", None, "requests_per_minute"),
    _Setting("tpm_limit", None, "tokens_per_minute"),
    _Setting("max_parallel_requests", None, "concurrent_requests"),
)
_REMARKS = {
    "tool_call_parser reasoning_parser reasoning_format": (
        "leave it out: the format is found from the chat template, and --format overrides that"
    ),
    "enable_auto_tool_choice jinja enable_prefix_caching enable_chunked_prefill cont_batching cb"
    " metrics enable_prompt_tokens_details": "leave it out: that is always on",
    "embedding embeddings rerank reranking pooling convert": (
        "leave it out: the model's own files say whether and how it embeds or reranks"
    ),
    "flash_attn fa enforce_eager batch_size b ubatch_size ub max_num_batched_tokens": (
        "leave it out: the engine chooses that itself"
    ),
    "tensor_parallel_size tp pipeline_parallel_size pp data_parallel_size dp tensor_split ts": (
        "a model uses one device. Run a server for each, behind a gateway with --upstream repeated"
    ),
    "override_generation_config": "use --temperature, --top-p and the like",
    "hf_token hft": "set the variable HF_TOKEN",
    "download_dir": "set the variable HF_HUB_CACHE",
    "otlp_traces_endpoint": "set the variable OTEL_EXPORTER_OTLP_ENDPOINT",
}
_CHAT_FIELDS = {
    "max_tokens": "n_predict num_predict predict max_new_tokens",
    "repetition_penalty": "repeat_penalty",
    "top_logprobs": "n_probs",
    "response_format": "guided_json json_schema format",
    "structured_outputs.regex": "guided_regex regex",
    "structured_outputs.choice": "guided_choice",
    "structured_outputs.grammar": "guided_grammar grammar ebnf",
    "reasoning_effort": "think",
    "thinking_token_budget": "reasoning_budget",
    "include_stop_str_in_output": "no_stop_trim",
    "temperature, max_tokens and the like, at the top level": "options",
}
_FIELDS_OF_PROTOCOL = {
    "completions": {"top_logprobs": "logprobs"},
    "messages": {
        "stop": "stop_sequences",
        "max_completion_tokens": "max_tokens",
        "response_format": "output_config.format",
        "reasoning_effort": "thinking, or output_config.effort",
        "thinking_token_budget": "thinking.budget_tokens",
    },
    "responses": {
        "max_tokens": "max_output_tokens",
        "max_completion_tokens": "max_output_tokens",
        "top_logprobs": "top_logprobs",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    },
}
"""Chat's fields, as the other protocols spell them."""
_ON_EVERY_PROTOCOL = ("max_tokens", "repetition_penalty", "temperature")
_ROUTES = {
    "/v1/chat/completions": "/api/chat /chat/completions",
    "/v1/completions": "/api/generate /completion /completions",
    "/v1/completions with suffix": "/infill",
    "/v1/embeddings": "/api/embed /api/embeddings /embedding /embeddings",
    "/v1/rerank": "/reranking /rerank",
    "/v1/models": "/api/tags /models",
}


def _ours(table: dict[str, str], theirs: str) -> str | None:
    return next((ours for ours, names in table.items() if theirs in names.split()), None)


def _setting(theirs: str) -> _Setting | None:
    return next((each for each in _SETTINGS if theirs in each.theirs.split()), None)


def _remark(theirs: str) -> str | None:
    return next((remark for names, remark in _REMARKS.items() if theirs in names.split()), None)


def flag_advice(flag: str, own_flags: set[str]) -> str | None:
    """For a flag that is not among a command's own."""
    name = flag.lstrip("-").replace("-", "_")
    field, setting = _ours(_CHAT_FIELDS, name), _setting(name)
    for ours in (name, field, setting and setting.theirs.split()[0]):
        if ours and (spelled := f"--{ours.replace('_', '-')}") in own_flags:
            return f"use {spelled}"
    if setting:
        if not setting.flag:
            return f"use {setting.key}, in the --config file of lastword serve"
        spelled = setting.flag.split()[0]
        is_elsewhere = spelled.startswith("--") and spelled not in own_flags
        return f"use {setting.flag}" + (", with lastword serve" if is_elsewhere else "")
    return f"use the request field {field}" if field else _remark(name)


def key_advice(key: str) -> str | None:
    """For an unknown key of the config file, or an unknown setting of a `Generator`."""
    name = key.replace("-", "_")
    setting = _setting(name)
    return f"use {setting.key}" if setting and setting.key != key else _remark(name)


def field_advice(field: str, protocol: str) -> str | None:
    """For a request's field that is refused."""
    in_chat = _ours(_CHAT_FIELDS, field)
    if ours := _FIELDS_OF_PROTOCOL.get(protocol, {}).get(in_chat or field):
        return f"use {ours}"
    if not in_chat:
        return None
    has_it = protocol in ("chat", "completions") or in_chat.startswith(_ON_EVERY_PROTOCOL)
    return f"use {in_chat}" if has_it else f"use {in_chat}, on /v1/chat/completions"


def route_advice(path: str) -> str | None:
    ours = _ours(_ROUTES, path)
    return ours and f"use {ours}"


def advised(problem: str, advice: str | None) -> str:
    return f"{problem}: {advice}" if advice else problem
