"""Which of a folder's or a repository's GGUF files a name means."""

import re
from collections.abc import Iterable
from pathlib import Path

from lastword.checkpoints import hub
from lastword.core.errors import ModelError

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
"""The end of a part's name, as in `model-00001-of-00003.gguf`."""
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_NOT_A_MODEL = re.compile(r"mmproj|(?:^|/)imatrix[^/]*$|[._-]imatrix\.gguf$", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """Those of all the parts of a model, given any one of them."""
    if not (split := _SPLIT.search(name)):
        return [name]
    total = int(split[2])
    return [_SPLIT.sub(f"-{part:05}-of-{total:05}", name) for part in range(1, total + 1)]


def gguf_source(place: str, quantization: str | None) -> str | None:
    """One model's path or `ID:FILE.gguf`. None if there is none, and no quantization was named."""
    folder = Path(place).expanduser()
    if folder.is_dir():
        name = _choose(place, quantization, _models_in(folder))
        return name and str(folder / name)
    snapshot = hub.cached_snapshot(place)
    names = _models_in(snapshot) if snapshot else []
    is_downloaded = quantization is not None and quantization.upper() in map(quantization_of, names)
    try:
        names = names if is_downloaded else _models(hub.file_names(place))
    except ModelError:  # Without a network, what has been downloaded is all that there is.
        if not snapshot:
            raise
    name = _choose(place, quantization, names)
    return name and f"{place}:{name}"


def _models_in(folder: Path) -> list[str]:
    files = (*folder.glob("*.gguf"), *folder.glob("*/*.gguf"))
    return _models(file.relative_to(folder).as_posix() for file in files)


def _models(names: Iterable[str]) -> list[str]:
    """The first part of each."""
    files = (name for name in names if name.endswith(".gguf") and not _NOT_A_MODEL.search(name))
    return sorted({part_names(name)[0] for name in files})


def quantization_of(name: str) -> str:
    """A file's quantization, or its whole name if that shows none."""
    found: list[str] = _QUANTIZATION.findall(name)
    return found[-1].upper() if found else name


def _choose(place: str, quantization: str | None, names: list[str]) -> str | None:
    labels = [quantization_of(name) for name in names]
    fitting = names
    if quantization:
        wanted = quantization.upper()
        by_label = [(label, name) for label, name in zip(labels, names, strict=True)]
        fitting = [name for label, name in by_label if label == wanted]
        fitting = fitting or [name for label, name in by_label if label == f"UD-{wanted}"]
    if len(fitting) == 1:
        return fitting[0]
    if not names and not quantization:
        return None
    if not names:
        raise ModelError(f"{place} has no GGUF files, so leave out :{quantization}")
    offered = [
        quantization_of(name) if labels.count(quantization_of(name)) == 1 else name
        for name in fitting or names
    ]
    problem = "several GGUF models" if fitting else f"no {quantization} file"
    raise ModelError(
        f"{place} has {problem}. Name one, as in {place}:{offered[0]}. It has: {', '.join(offered)}"
    )
