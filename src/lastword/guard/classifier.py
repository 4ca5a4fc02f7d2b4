"""A Hugging Face text or token classifier, as a detector."""

from collections.abc import Sequence

from lastword.core.errors import ModelError
from lastword.core.events import Detection
from lastword.encoders.labeller import OUTSIDE, Labeller
from lastword.guard.detector import Context, found
from lastword.guard.settings import ModelSettings


class Classifier:
    def __init__(self, settings: ModelSettings) -> None:
        try:
            self._labeller = Labeller(settings.source)
        except ModelError as error:
            raise ModelError(f"cannot load the detector {settings.source}: {error}") from error
        self.labels_tokens, names = self._labeller.labels_tokens, self._labeller.names
        unflagged = OUTSIDE if self.labels_tokens else names[0] if len(names) > 1 else None
        self._flagged = set(settings.labels or set(names) - {unflagged})
        if unknown := self._flagged - set(names):
            known = ", ".join(dict.fromkeys(names))
            raise ModelError(f"{settings.source} has no label {min(unknown)}; it has: {known}")

    async def judge(self, texts: Sequence[str], _: Context) -> list[list[Detection]]:
        return [
            [
                found(name, "model", start, end, text[start:end], score)
                for name, score, start, end in labels
                if name in self._flagged
            ]
            for text, labels in zip(texts, await self._labeller.label(texts), strict=True)
        ]
