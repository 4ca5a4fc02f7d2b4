"""Any of transformers' encoders, in float32 and a text at a time, so that none is padded."""

from collections.abc import Sequence
from typing import Any

import tokenizers
import torch
import transformers

from lastword.checkpoints.adapter import AdaptedCheckpoint
from lastword.checkpoints.checkpoint import Array, Checkpoint
from lastword.checkpoints.safetensors import FolderCheckpoint
from lastword.core.errors import ModelError
from lastword.runners import machine
from lastword.runners.encoding import Output, PreparedEncoder, Tokens
from lastword.runners.torch import devices
from lastword.runners.torch.adapter import merge_adapter
from lastword.runners.torch.blueprint import as_model_errors
from lastword.settings import EngineSettings

_AUTO_CLASSES = {
    Output.STATES: transformers.AutoModel,
    Output.TEXT_LOGITS: transformers.AutoModelForSequenceClassification,
    Output.TOKEN_LOGITS: transformers.AutoModelForTokenClassification,
}
_UNSTATED_POSITIONS = 512


def prepare(checkpoint: Checkpoint, settings: EngineSettings, output: Output) -> PreparedEncoder:
    adapter = checkpoint.adapter if isinstance(checkpoint, AdaptedCheckpoint) else None
    base = checkpoint.base if isinstance(checkpoint, AdaptedCheckpoint) else checkpoint
    if not isinstance(base, FolderCheckpoint):
        raise ModelError("the torch runner reads an encoder only from Hugging Face's layout")
    # transformers fetches what it needs, such as a SentencePiece file or older weights.
    source = base.source if base.files.is_remote else base.folder
    device = devices.find(settings.device)
    trust = {"trust_remote_code": settings.trust_remote_code}
    # A config can name an attention kernel to download and run, so the choice is never left to it.
    options = {"dtype": torch.float32, "attn_implementation": "eager", **trust}
    with as_model_errors(checkpoint.source):
        inner = transformers.AutoTokenizer.from_pretrained(source, **trust).backend_tokenizer
        module, report = _AUTO_CLASSES[output].from_pretrained(
            source, output_loading_info=True, **options
        )
        missing = sorted(report["missing_keys"])  # They would be left random.
        if output is Output.STATES:
            missing = [name for name in missing if not name.startswith(("pooler.", "decoder."))]
        if missing:
            raise ValueError(f"it has no tensor {missing[0]}")
        if module.config.is_encoder_decoder and output is Output.STATES:
            module = module.get_encoder()
    if adapter:
        merge_adapter(module, adapter)

    def start(_: int) -> TorchEncoder:
        torch.set_num_threads(settings.threads or machine.cores())
        return TorchEncoder(module.to(device).eval(), output)

    tokenizer = tokenizers.Tokenizer.from_str(inner.to_str())
    size, width = module.get_input_embeddings().num_embeddings, module.config.hidden_size
    return PreparedEncoder(
        f"torch/{device.type}", tokenizer, size, width, _positions(module), start
    )


def _positions(module: Any) -> int:
    """RoBERTa and its kin count positions from after the padding token's id."""
    for name, table in module.named_modules():
        if name.endswith("position_embeddings") and isinstance(table, torch.nn.Embedding):
            unused = 0 if table.padding_idx is None else table.padding_idx + 1
            return int(table.num_embeddings - unused)
    return int(module.config.to_dict().get("max_position_embeddings") or _UNSTATED_POSITIONS)


class TorchEncoder:
    """Implements `EncoderRunner`."""

    def __init__(self, module: Any, output: Output) -> None:
        self._module, self._output, self._device = module, output, module.device
        self._has_types = module.config.to_dict().get("type_vocab_size", 0) > 1

    def forward(self, texts: Sequence[Tokens]) -> list[Array]:
        with devices.working_on(self._device):
            return [self._rows(text).float().cpu().numpy() for text in texts]

    def close(self) -> None:
        del self._module
        devices.give_back(self._device)

    def _rows(self, text: Tokens) -> Any:
        inputs = {"input_ids": text.ids} | (
            {"token_type_ids": text.types} if self._has_types else {}
        )
        result = self._module(
            **{
                name: torch.tensor(row[None]).long().to(self._device)
                for name, row in inputs.items()
            }
        )
        if self._output is Output.STATES:
            return result.last_hidden_state[0]
        return result.logits if self._output is Output.TEXT_LOGITS else result.logits[0]
