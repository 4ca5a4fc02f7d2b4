"""How a probe stops short of passing."""


class Skip(Exception):
    """The probe cannot tell, for this reason."""


class Refused(Skip):
    """A 4xx, or overload. To refuse a request is not to answer it wrongly."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the server refused the request with {status}: {message}")
        self.status = status


class Fault(Exception):
    def __init__(self, what: str, expected: object, actual: object) -> None:
        super().__init__(what)
        self.expected, self.actual = expected, actual


class Failed(Fault):
    """A 500."""


class Mismatch(Fault):
    """Two replies disagree, which is a fault only if the model repeats itself."""


def require(holds: object, what: str, expected: object, actual: object) -> None:
    if not holds:
        raise Fault(what, expected, actual)


def same(what: str, expected: object, actual: object) -> None:
    if expected != actual:
        raise Mismatch(what, expected, actual)
