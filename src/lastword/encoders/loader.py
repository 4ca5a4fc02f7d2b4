"""Whether a checkpoint is an encoder's, and the model that it makes."""

import msgspec

from lastword import logs
from lastword.checkpoints.adapter import AdaptedCheckpoint
from lastword.checkpoints.checkpoint import Checkpoint
from lastword.checkpoints.folder import SENTENCE_FILES, Folder
from lastword.checkpoints.safetensors import FolderCheckpoint
from lastword.core.errors import ModelError
from lastword.encoders.encoder import Encoder
from lastword.encoders.inputs import Prompts
from lastword.encoders.model import Embedder, EncoderModel, Reranker
from lastword.encoders.pooling import modules_of, read_pooling
from lastword.runners.encoding import Output, labels_of, output_of
from lastword.settings import EngineSettings

_ENCODER_TYPES = ("bert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta")
"""These cannot generate, so they embed even without sentence-transformers' files."""


class _Prompts(msgspec.Struct):
    prompts: dict[str, str] | None = None
    default_prompt_name: str | None = None


def is_encoder(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    only_encodes = config.get("model_type") in _ENCODER_TYPES and not config.get("is_decoder")
    pools = any(module.kind == "Pooling" for module in modules_of(checkpoint))
    is_folder = _files_of(checkpoint) is not None
    return is_folder and (only_encodes or pools or output_of(checkpoint) is not Output.STATES)


def load_encoder(checkpoint: Checkpoint, settings: EngineSettings) -> EncoderModel:
    files, output = _files_of(checkpoint), output_of(checkpoint)
    assert files
    if settings.draft:
        raise ModelError(f"{checkpoint.source} does not generate, so it cannot have a draft model")
    if output is Output.TEXT_LOGITS and len(labels_of(checkpoint)) == 1:
        return Reranker(Encoder(checkpoint, settings))
    if output is not Output.STATES:
        advice = "It can be a guardrail's model detector"
        raise ModelError(f"{checkpoint.source} is a classifier, and not a reranker. {advice}")
    if not modules_of(checkpoint):  # Another program may have downloaded the model without them.
        files.fetch(SENTENCE_FILES)
    pooling = read_pooling(checkpoint, files)
    try:
        given = msgspec.convert(checkpoint.settings("config_sentence_transformers.json"), _Prompts)
    except msgspec.ValidationError as error:
        raise ModelError(f"cannot read the prompts of {checkpoint.source}: {error}") from None
    prompts = Prompts(given.prompts or {}, given.default_prompt_name)
    encoder = Encoder(checkpoint, settings)
    logs.info("embedding", model=checkpoint.source, pooling=",".join(pooling.modes))
    return Embedder(encoder, pooling, prompts)


def _files_of(checkpoint: Checkpoint) -> Folder | None:
    base = checkpoint.base if isinstance(checkpoint, AdaptedCheckpoint) else checkpoint
    return base.files if isinstance(base, FolderCheckpoint) else None
