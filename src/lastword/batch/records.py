"""A batch's output: a record for each line, and what it says of how the line ended."""

from typing import Any

from msgspec import Struct

from lastword.batch.lines import BadLine
from lastword.core.events import Cause, Json

ID_PREFIX = "batch_req_"
_WITHOUT_ENDING = "ok"
"""The count's word for a reply that generates nothing, such as embeddings."""


class Response(Struct):
    status_code: int
    request_id: str | None
    body: Any


class Problem(Struct):
    code: str
    message: str
    line: int


class Record(Struct):
    id: str
    custom_id: str | int | None
    response: Response | None
    error: Problem | None

    @classmethod
    def of_bad_line(cls, line: BadLine) -> "Record":
        problem = Problem(line.code, f"line {line.number}: {line.problem}", line.number)
        return cls(f"{ID_PREFIX}line_{line.number}", line.custom_id, None, problem)

    def causes(self) -> list[str]:
        """One for each choice. A server that sends no `ending` is counted by its finish reason."""
        if self.error or not self.response:
            return [Cause.ERROR]
        reply: Json = self.response.body
        choices = reply.get("choices")
        return [_cause(each) for each in (choices if isinstance(choices, list) else [reply])]


def _cause(choice: Any) -> str:
    match choice:
        case (
            {"ending": {"cause": str(word)}}
            | {"finish_reason": str(word)}
            | {"stop_reason": str(word)}
            | {"incomplete_details": {"reason": str(word)}}
            | {"status": str(word)}
        ):
            return word[:40]
        case _:
            return _WITHOUT_ENDING
