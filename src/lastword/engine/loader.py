"""From a model's name to a model that is ready to answer."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import msgspec

from lastword import logs
from lastword.checkpoints import open_checkpoint
from lastword.checkpoints.checkpoint import TOOL_TEMPLATE, Checkpoint
from lastword.checkpoints.vocabulary import read_tokenizer
from lastword.core.errors import ModelError
from lastword.core.limits import RequestLimits
from lastword.core.request import Sampling
from lastword.encoders.loader import is_encoder, load_encoder
from lastword.encoders.model import EncoderModel
from lastword.engine.drafts.draft_model import DraftModel
from lastword.engine.drafts.pairing import shared_vocabulary
from lastword.engine.local_model import LocalModel
from lastword.engine.loop import Engine
from lastword.engine.preparer import Preparer
from lastword.engine.sampling import defaults_from, with_defaults
from lastword.engine.state.budget import process_budget
from lastword.engine.tokenizer import Tokenizer
from lastword.formats.conversation import Conversations
from lastword.formats.records import format_named
from lastword.formats.template import Template
from lastword.runners.interface import Runner
from lastword.runners.selection import choose_runner
from lastword.settings import EngineSettings


def load(source: str, settings: EngineSettings, limits: RequestLimits) -> LocalModel | EncoderModel:
    checkpoint = open_checkpoint(source, settings.adapter)
    if is_encoder(checkpoint):
        return load_encoder(checkpoint, settings)
    prepared = choose_runner(checkpoint, settings)
    size = prepared.vocabulary_size
    tokenizer = load_tokenizer(checkpoint, size)
    conversations = _conversations(checkpoint, tokenizer, settings)
    generation = checkpoint.settings("generation_config.json")
    eos = _end_tokens(checkpoint, tokenizer)
    chosen = msgspec.convert(settings, Sampling, from_attributes=True)
    defaults = with_defaults(chosen, defaults_from(generation))
    start_draft = (
        _prepare_draft(settings.draft, source, tokenizer, settings) if settings.draft else None
    )
    runner = prepared.start()
    with ExitStack() as on_failure:
        on_failure.callback(runner.close)
        draft_model = start_draft(runner) if start_draft else None
        on_failure.pop_all()
    has_own_budget = settings.kv_cache_mib or runner.capacity.reserved
    engine = Engine(runner, settings, None if has_own_budget else process_budget(), draft_model)
    capacity = settings.max_batch + limits.waiting_requests
    template = conversations and (conversations.sources, conversations.format)
    facts = (
        checkpoint.identity,
        checkpoint.config,
        generation,
        defaults,
        template,
        prepared.name,
        settings.describe_schemas,
        settings.repetition_detection,
        engine.capacity.context,
    )
    identity = hashlib.sha256(repr(facts).encode()).hexdigest()
    preparer = Preparer(
        tokenizer,
        conversations,
        eos,
        defaults,
        engine.capacity.context,
        settings.repetition_detection,
    )
    return LocalModel(engine, preparer, capacity, identity)


def _prepare_draft(
    draft: str, source: str, tokenizer: Tokenizer, settings: EngineSettings
) -> Callable[[Runner], DraftModel]:
    """Check a pairing before any weights are downloaded."""
    pairing = f"{draft} cannot draft for {source}"
    if not settings.speculation:
        raise ModelError(f"{pairing}: speculation is off")
    checkpoint = open_checkpoint(draft)
    prepared = choose_runner(checkpoint, settings)
    size = shared_vocabulary(
        tokenizer, load_tokenizer(checkpoint, prepared.vocabulary_size), pairing
    )

    def start(drafted_for: Runner) -> DraftModel:
        runner = prepared.start()
        if not (runner.capacity.paged and drafted_for.capacity.paged):
            runner.close()
            raise ModelError(f"{pairing}: one keeps a state that cannot be rolled back")
        return DraftModel(runner, size, settings.prefix_cache_tokens)

    return start


def load_tokenizer(checkpoint: Checkpoint, size: int) -> Tokenizer:
    return Tokenizer(read_tokenizer(checkpoint), size, _named_tokens(checkpoint))


def _named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    named = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in checkpoint.settings(file).items():
            spelling = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(spelling, str):
                named[name] = spelling
    return named


def _end_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> set[int]:
    ends = {tokenizer.added.get(tokenizer.named.get("eos_token", ""), -1)}
    for config in (checkpoint.settings("generation_config.json"), checkpoint.config):
        listed = config.get("eos_token_id")
        ends.update([listed] if isinstance(listed, int) else listed or ())
    return {token for token in ends if 0 <= token < len(tokenizer.pieces)}


def _template_sources(checkpoint: Checkpoint, settings: EngineSettings) -> dict[str, str | None]:
    """By name: `default`, and perhaps `tool_use` for conversations with tools."""
    if settings.chat_template:
        try:
            return {"default": Path(settings.chat_template).read_text(encoding="utf-8-sig")}
        except (OSError, UnicodeDecodeError) as error:
            raise ModelError(f"cannot read the chat template: {error}") from error
    if default := checkpoint.text("chat_template.jinja"):
        return {"default": default, "tool_use": checkpoint.text(TOOL_TEMPLATE)}
    source = checkpoint.settings("tokenizer_config.json").get("chat_template")
    source = source or checkpoint.settings("chat_template.json").get("chat_template")
    if isinstance(source, list):
        return {each["name"]: each["template"] for each in source}
    return source if isinstance(source, dict) else {"default": source}


def _conversations(
    checkpoint: Checkpoint, tokenizer: Tokenizer, settings: EngineSettings
) -> Conversations | None:
    chosen = format_named(settings.format) if settings.format else None
    sources = _template_sources(checkpoint, settings)
    for_tools = sources.get("tool_use")
    if not (default := sources.get("default") or for_tools):
        return None
    ends = _end_tokens(checkpoint, tokenizer)
    conversations = Conversations(
        Template(default, tokenizer.named),
        tokenizer.added,
        [spelling for spelling, id_ in tokenizer.added.items() if id_ in tokenizer.special],
        chosen,
        tool_template=Template(for_tools, tokenizer.named) if for_tools else None,
        end_tokens=[spelling for spelling, id_ in tokenizer.added.items() if id_ in ends],
        describes_schemas=settings.describe_schemas,
    )
    if conversations.would_leak_reasoning:
        logs.warning(
            "thinking is off: the chat template marks reasoning in a way that cannot be split",
            model=checkpoint.source,
            remedy="name its format with --format",
        )
    return conversations
