"""A server's config and keys, read and checked: at the start, and again at each SIGHUP."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import asdict, replace

from lastword import logs
from lastword.core.errors import LastwordError
from lastword.http_client import is_loopback
from lastword.server.access import Access
from lastword.server.config import Config
from lastword.server.keys import named_keys, plain_keys

_RELOADED = (
    "models",
    "detectors",
    "keys",
    "api_keys_env",
    "allowed_origins",
    "passthrough_headers",
    "bearer_header",
)


class Setup(NamedTuple):
    config: Config
    access: Access


@dataclass(frozen=True)
class SetupSource:
    read_config: Callable[[], Config]
    """Reads the files anew, and puts the flags over them."""
    api_keys: Sequence[str]
    no_auth: bool

    def read(self) -> Setup:
        return self._checked(self.read_config())

    def read_again(self, running: Setup) -> Setup:
        """Settings that only a restart can change keep their running values."""
        fresh = asdict(self.read_config())
        config = replace(running.config, **{name: fresh[name] for name in _RELOADED})
        setup = self._checked(config)
        if running.access.has_keys and not (setup.access.has_keys or self.no_auth):
            raise LastwordError("no key would be left, so anyone would be served")
        if ignored := [name for name, value in asdict(config).items() if value != fresh[name]]:
            logs.warning("some settings need a restart", settings=",".join(ignored))
        return setup

    def _checked(self, config: Config) -> Setup:
        keys = plain_keys(self.api_keys, config.api_keys_env)
        keys += named_keys(config.keys, config.models)
        if not (keys or self.no_auth or is_loopback(config.host)):
            raise LastwordError(
                f"anyone could reach {config.host}: give --api-key, or else --no-auth"
            )
        if not (config.models or config.detectors):
            raise LastwordError(
                "there is no model to serve: name one, an --upstream, or some in the config"
            )
        return Setup(config, Access(keys, config.allowed_origins, no_auth=self.no_auth))


@contextmanager
def surviving_a_failed_reload() -> Iterator[None]:
    try:
        yield
    except LastwordError as error:
        logs.warning("reload failed, so nothing changed", why=str(error))
    except Exception:
        logs.exception("reload failed, so nothing changed")
