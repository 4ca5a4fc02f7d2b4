"""The exceptions by which a probe is skipped or fails. A probe that returns has passed."""


class Skip(Exception):
    """The probe has no evidence either way. The message says why."""


class Refused(Skip):
    """The server declined the request or was busy, which is not the same as a wrong answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the server refused the request with {status}: {message}")
        self.status = status

    @property
    def is_bad_request(self) -> bool:
        """Whether the server objects to the body, so that another body might be accepted."""
        return self.status in (400, 422)


class Fault(Exception):
    """The server did something wrong. `what` names the thing that is not as expected."""

    def __init__(self, what: str, expected: object, actual: object) -> None:
        super().__init__(what)
        self.expected = expected
        self.actual = actual


class ServerError(Fault):
    """The server answered with a status such as 500."""


class Mismatch(Fault):
    """Two replies disagree, which is the server's fault only if the model is deterministic.

    The checker sends the probe's requests again before it counts this as a failure.
    """


def require(holds: bool, what: str, expected: object, actual: object) -> None:
    """Check something that one reply proves by itself."""
    if not holds:
        raise Fault(what, expected, actual)


def require_same(what: str, expected: object, actual: object) -> None:
    """Check a value against an expectation that came from another reply."""
    if expected != actual:
        raise Mismatch(what, expected, actual)
