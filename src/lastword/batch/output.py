"""The output file, which is also the only account of what a batch has done.

- A record is appended whole, with its newline, as soon as its reply has come. So a kill can tear
  only the last line, and that line's request is simply sent again.
- A record's id is a digest of its request. A run keeps the answers that match a line of its input,
  and refuses a file that holds any other, so it never mixes two batches or overwrites a stranger's.
- Errors are taken out as a run starts, and their lines are tried again.

So when a run finishes, each line has exactly one record. The ids are kept in a temporary database,
which spills to disk, so that memory does not grow with the batch.
"""

import os
import shutil
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec
from filelock import FileLock, Timeout

from lastword.batch.lines import BadLine, Line, read_lines
from lastword.batch.records import ID_PREFIX, Problem, Record
from lastword.core.errors import LastwordError
from lastword.protocols.codec import encode

_RECORD_START = b'{"id":"' + ID_PREFIX.encode()
_TABLE = "CREATE TABLE lines (custom_id BLOB PRIMARY KEY, number, id, is_done) WITHOUT ROWID"


class Output:
    def __init__(self, source: Path, salt: str, index: sqlite3.Connection) -> None:
        """`salt` is whatever decides the replies, apart from the lines themselves."""
        self.total = self.done = self.failed = 0
        """Lines that are not blank; those that have a record; and those whose record is an error."""
        self.causes: Counter[str] = Counter()
        self.first_error: Problem | None = None
        self._source, self._salt, self._index = source, salt, index
        self._file: BinaryIO
        index.execute(_TABLE)
        for line in read_lines(source):
            self.total += 1
            if isinstance(line, Line):
                row = encode(line.custom_id), line.number, self.id_of(line)
                index.execute("INSERT OR IGNORE INTO lines VALUES (?, ?, ?, FALSE)", row)

    def id_of(self, line: Line) -> str:
        return ID_PREFIX + line.digest(self._salt)

    def unanswered(self) -> Iterator[Line | BadLine]:
        for line in read_lines(self._source):
            query = "SELECT number, is_done FROM lines WHERE custom_id = ?"
            row = self._index.execute(query, [encode(line.custom_id)]).fetchone()
            first, is_done = row or (None, False)
            if first not in (None, line.number):
                # Without its custom_id, so that it cannot be taken for the other line's result.
                problem = f"its custom_id {line.custom_id!r} is that of line {first}"
                yield BadLine(line.number, None, "duplicate_custom_id", problem)
            elif not is_done:
                yield line

    def add(self, record: Record) -> None:
        self._file.write(encode(record) + b"\n")
        self._file.flush()
        self._count(record)

    @contextmanager
    def appending_to(self, path: Path) -> Iterator[None]:
        if path.exists():
            self._keep_answers(path)
        with path.open("ab") as self._file:
            yield
            os.fsync(self._file.fileno())

    def _keep_answers(self, path: Path) -> None:
        """The file is replaced in one step, so a kill meanwhile leaves it as it was."""
        kept_path = path.with_name(f"{path.name}.partial")
        try:
            with path.open("rb") as earlier, kept_path.open("wb") as kept:
                for number, data in enumerate(earlier, 1):
                    if self._is_answer(data, f"line {number} of {path}"):
                        kept.write(data.rstrip() + b"\n")
                kept.flush()
                os.fsync(kept.fileno())
            shutil.copymode(path, kept_path)
            kept_path.replace(path)
        finally:
            kept_path.unlink(missing_ok=True)

    def _is_answer(self, data: bytes, place: str) -> bool:
        advice = "Give another output file, or delete this one"
        try:
            record = msgspec.json.decode(data, type=Record)
        except (msgspec.DecodeError, UnicodeDecodeError):
            start = data.strip(b"\0\r\n ")[: len(_RECORD_START)]  # A power cut can leave zeros.
            if _RECORD_START.startswith(start):
                return False
            raise LastwordError(f"{place} is not a result of lastword batch. {advice}") from None
        if record.error:
            return False
        update = "UPDATE lines SET is_done = TRUE WHERE custom_id = ? AND id = ? AND NOT is_done"
        if not self._index.execute(update, [encode(record.custom_id), record.id]).rowcount:
            raise LastwordError(
                f"{place} is the result of another model, or of a request that {self._source}"
                f" does not hold (custom_id {record.custom_id!r}). {advice}"
            )
        self._count(record)
        return True

    def _count(self, record: Record) -> None:
        self.done += 1
        self.failed += record.error is not None
        self.first_error = self.first_error or record.error
        self.causes.update(record.causes())


@contextmanager
def opened(source: Path, target: Path, salt: str) -> Iterator[Output]:
    if not source.is_file():
        raise LastwordError(f"{source} is not a file")
    if target.exists() and (not target.is_file() or target.samefile(source)):
        raise LastwordError(f"the output needs a file of its own, unlike {target}")
    target = target.resolve()
    lock_path = target.with_name(f"{target.name}.lock")
    try:
        with ExitStack() as stack:
            stack.enter_context(FileLock(lock_path, timeout=0))
            stack.callback(lock_path.unlink, missing_ok=True)
            output = Output(source, salt, stack.enter_context(closing(sqlite3.connect(""))))
            stack.enter_context(output.appending_to(target))
            yield output
    except Timeout:
        raise LastwordError(f"another batch is writing {target}") from None
    except OSError as error:
        raise LastwordError(f"cannot use {error.filename or target}: {error.strerror}") from None
