"""A Hugging Face text or token classifier. Needs the `torch` extra."""

import asyncio
import queue
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lastword.core.errors import ModelError
from lastword.core.events import Detection
from lastword.guard.detector import Context, found
from lastword.guard.settings import ModelSettings

_BATCH = 8


class Classifier:
    """Runs in one thread of its own, on all the texts that have come in meanwhile.

    A text longer than the model's window is read in overlapping windows.
    """

    def __init__(self, settings: ModelSettings) -> None:
        try:
            import torch  # noqa: F401
            import transformers
        except ImportError:
            raise ModelError("a model detector needs the extra: pip install '.[torch]'") from None
        try:
            config = transformers.AutoConfig.from_pretrained(
                settings.source, trust_remote_code=False, attn_implementation="eager"
            )
            kinds = config.architectures or [""]
            self.labels_tokens = kinds[0].endswith("ForTokenClassification")
            if not (self.labels_tokens or kinds[0].endswith("ForSequenceClassification")):
                raise ModelError(f"{settings.source} is neither a text nor a token classifier")
            task: Any = "token-classification" if self.labels_tokens else "text-classification"
            self._pipeline: Any = transformers.pipeline(
                task,
                settings.source,
                config=config,
                device="cpu",
                trust_remote_code=False,
                model_kwargs={"attn_implementation": "eager"},
            )
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot load the detector {settings.source}: {error}") from error
        config, tokenizer = self._pipeline.model.config, self._pipeline.tokenizer
        window = getattr(config, "max_position_embeddings", 512)
        if tokenizer.model_max_length > window:
            tokenizer.model_max_length = window - 2
        self._overlap = tokenizer.model_max_length // 4
        names = [config.id2label[index] for index in range(config.num_labels)]
        self._names = [name.removeprefix("B-").removeprefix("I-") for name in names]
        unflagged = "O" if self.labels_tokens else names[0] if len(names) > 1 else None
        self._labels = set(settings.labels or set(self._names) - {unflagged})
        if unknown := self._labels - set(self._names):
            known = ", ".join(dict.fromkeys(self._names))
            raise ModelError(f"{settings.source} has no label {min(unknown)}; it has: {known}")
        self._waiting: queue.SimpleQueue[tuple[str, Future[list[Detection]]]] = queue.SimpleQueue()
        self._thread = ThreadPoolExecutor(1, "lastword-classifier")

    async def judge(self, texts: Sequence[str], _: Context) -> list[list[Detection]]:
        futures: list[Future[list[Detection]]] = [Future() for _ in texts]
        for pair in zip(texts, futures, strict=True):
            self._waiting.put(pair)
        self._thread.submit(self._drain)
        return await asyncio.gather(*map(asyncio.wrap_future, futures))

    def _drain(self) -> None:
        while not self._waiting.empty():
            taken = [self._waiting.get() for _ in range(min(_BATCH, self._waiting.qsize()))]
            if not (live := [pair for pair in taken if pair[1].set_running_or_notify_cancel()]):
                continue
            try:
                results = (self._entities if self.labels_tokens else self._classes)(
                    [t for t, _ in live]
                )
            except Exception as error:
                for _, future in live:
                    future.set_exception(error)
            else:
                for (_, future), result in zip(live, results, strict=True):
                    future.set_result(result)

    def _entities(self, texts: list[str]) -> list[list[Detection]]:
        options = {"aggregation_strategy": "max", "stride": self._overlap, "batch_size": _BATCH}
        return [
            [
                found(
                    e["entity_group"],
                    "model",
                    e["start"],
                    e["end"],
                    text[e["start"] : e["end"]],
                    float(e["score"]),
                )
                for e in entities
                if e["entity_group"] in self._labels
            ]
            for text, entities in zip(texts, self._pipeline(texts, **options), strict=True)
        ]

    def _classes(self, texts: list[str]) -> list[list[Detection]]:
        """A label's score is its highest in any window."""
        import torch

        model = self._pipeline.model
        options = {"truncation": True, "padding": True, "return_overflowing_tokens": True}
        windows = self._pipeline.tokenizer(
            texts, stride=self._overlap, return_tensors="pt", **options
        )
        owners = windows.pop("overflow_to_sample_mapping")
        with torch.inference_mode():
            batches = (
                {k: v[i : i + _BATCH] for k, v in windows.items()}
                for i in range(0, len(owners), _BATCH)
            )
            logits = torch.cat([model(**batch).logits for batch in batches])
        apart = model.config.problem_type == "multi_label_classification" or logits.shape[1] == 1
        scores = logits.sigmoid() if apart else logits.softmax(-1)
        return [
            [
                found(name, "model", 0, len(text), text, score)
                for name, score in zip(
                    self._names, scores[owners == index].amax(0).tolist(), strict=True
                )
                if name in self._labels
            ]
            for index, text in enumerate(texts)
        ]
