"""How much personal data the built-in detectors hide, and how often they flag source code.

PII_FILE has a JSON object on each line: {"text", "spans": [{"type", "start", "end"}]}, with the
type names of Presidio's research data. A value counts only if every character of it is flagged.

The source code is a seeded sample of the packages installed beside this Python. Every flag in it
is printed, because only a reader can tell an author's real address from a mistake.
"""

import argparse
import json
import random
import sysconfig
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from lastword.core.events import Detection
from lastword.guard.catalog import Catalog
from lastword.guard.checked_text import CheckedText
from lastword.guard.checks import Checks
from lastword.guard.detector import Context

TYPES = {
    "EMAIL_ADDRESS": "emails",
    "PHONE_NUMBER": "phones",
    "CREDIT_CARD": "cards",
    "IBAN_CODE": "IBANs",
    "IP_ADDRESS": "IP addresses",
}
SOURCE_SUFFIXES = {".py", ".pyi", ".js", ".ts", ".c", ".h", ".cpp", ".hpp"}
MEGABYTE = 1_000_000
MOST_FROM_A_FILE = 100_000
CATALOG = Catalog({})


def flags(detector_id: str, text: str) -> list[Detection]:
    """As a guard finds them: in the decoded text, with offsets into the text as it is written."""
    checks = Checks([(CATALOG.detectors[detector_id], Context())])
    checked = CheckedText(checks.all)
    checked.push(text)
    checked.close(cut=False)
    return [flag.detection for flag in checked.take_all()]


def report_recall(path: Path) -> None:
    hidden, total, strays = Counter(), Counter(), 0
    for line in path.read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        flagged = [set(range(flag.start, flag.end)) for flag in flags("pii", row["text"])]
        covered, labelled = set().union(*flagged), set()
        for span in row["spans"]:
            if name := TYPES.get(span["type"]):
                value = set(range(span["start"], span["end"]))
                labelled |= value
                total[name] += 1
                hidden[name] += value <= covered
        strays += sum(flag.isdisjoint(labelled) for flag in flagged)
    for name in TYPES.values():
        print(f"{name}: {hidden[name]} of {total[name]} hidden whole")
    share = hidden.total() / max(total.total(), 1)
    print(f"all: {hidden.total()} of {total.total()} ({share:.1%})")
    print(f"flags on text that has none of these types: {strays}")


def source_files(root: Path, seed: int) -> Iterator[Path]:
    """Takes a file from each package in turn, so that the largest do not fill the sample."""
    packages = defaultdict(list)
    for path in sorted(root.rglob("*")):
        if path.suffix in SOURCE_SUFFIXES and path.is_file():
            packages[path.relative_to(root).parts[0]].append(path)
    rng = random.Random(seed)
    for paths in packages.values():
        rng.shuffle(paths)
    for turn in zip_longest(*packages.values()):
        yield from filter(None, turn)


def report_source(seed: int, megabytes: float) -> None:
    root = Path(sysconfig.get_path("purelib"))
    size, seconds, labels = 0, 0.0, Counter()
    for path in source_files(root, seed):
        if size >= megabytes * MEGABYTE:
            break
        source = path.read_bytes()[:MOST_FROM_A_FILE]
        size += len(source)
        text = source.decode(errors="replace")
        started = time.perf_counter()
        found = flags("pii", text) + flags("secrets", text)
        seconds += time.perf_counter() - started
        for flag in found:
            labels[flag.detection] += 1
            before, after = text[max(flag.start - 30, 0) : flag.start], text[flag.end :][:20]
            excerpt = f"{before}«{flag.text[:80]}»{after}"
            print(f"{flag.detection:14} {path.relative_to(root)}: {excerpt!r}")
    read = size / MEGABYTE
    print(f"seed {seed}: {labels.total()} flags in {read:.1f} MB: {dict(labels.most_common())}")
    print(f"{labels.total() / read:.1f} flags per MB; {read / seconds:.1f} MB per second")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pii_file", metavar="PII_FILE", nargs="?", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample of source code")
    parser.add_argument("--megabytes", type=float, default=10, help="the size of that sample")
    arguments = parser.parse_args()
    report_source(arguments.seed, arguments.megabytes)
    if arguments.pii_file:
        report_recall(arguments.pii_file)
    else:
        print("To measure recall too: python -m benchmarks.detectors PII_FILE (see --help)")


if __name__ == "__main__":
    main()
