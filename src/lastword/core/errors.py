"""The errors that lastword raises. Each protocol puts them in its own envelope."""


class LastwordError(Exception):
    """The base of every error that lastword raises on purpose."""


class ModelError(LastwordError):
    """A model cannot be found, loaded or run."""


class RequestError(LastwordError):
    """A request was refused or failed. `status` is the HTTP status that says so."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        retry_after: str | None = None,
        downstream: bool = False,
        field_path: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.field_path = field_path
        """The place within `param`, such as `messages[2].role`."""
        self.status = status
        self.code = code
        self.retry_after = retry_after
        self.downstream = downstream
        """The status is an upstream's or a detector's, not our own verdict on the request."""
        self.index: int | None = None
        """Which of several prompts or texts it is about."""

    def of_item(self, items: str, index: int) -> "RequestError":
        """The same error, about one item of a list."""
        error = RequestError(f"{items}[{index}]: {self.message}")
        vars(error).update(vars(self), message=error.message, index=index)
        return error
