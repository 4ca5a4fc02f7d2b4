import gc
import os
import shutil
import subprocess
from contextlib import ExitStack
from functools import cache
from unittest.mock import Mock

import pytest
from hypothesis import settings

from lastword import logs
from lastword.engine.drafts import passes
from lastword.engine.drafts.step_time import StepTime
from lastword.engine.loader import load
from lastword.server.limits import Limits
from lastword.settings import DEFAULT_MODEL, EngineSettings
from tests.support.detectors import DetectorServer
from tests.support.scripted import scripted
from tests.support.serving import eventually, in_thread, serving
from tests.support.upstreams import Scripted

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ON_EACH_RUNNER = pytest.mark.parametrize("runner", ["cpu", "torch"], scope="module")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=300
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Each worker keeps to its own cores. Two engines that spin on the same ones slow each other."""
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores, number = sorted(os.sched_getaffinity(0)), int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[number :: worker["workercount"]] or cores)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Closing a model collects garbage, which would walk all of torch and transformers each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def restored_logging(monkeypatch):
    """A command that is run in this process points the log at a stream that it then closes."""
    monkeypatch.setattr(logs.LOGGER, "handlers", [])
    level = logs.LOGGER.level
    yield
    logs.LOGGER.setLevel(level)


def load_model(source, **options):
    return load(str(source), EngineSettings(**options), Limits())


@pytest.fixture
def free_drafts(monkeypatch):
    """Rows and a draft model's passes seem to cost next to nothing, whatever the clock says."""
    monkeypatch.setattr(StepTime, "of", lambda self, rows: 1 + rows / 1e4)
    monkeypatch.setattr(StepTime, "record", lambda *_: None)
    monkeypatch.setattr(passes, "StepTime", lambda: Mock(of=lambda rows: 0))
    monkeypatch.setattr(passes, "time", Mock(perf_counter=lambda: 0))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def saying(stack):
    """Starts a server whose model says the given tokens."""
    return lambda *script, **options: stack.enter_context(serving(scripted(*script, **options)))


@pytest.fixture(scope="session")
def real_server():
    """One server for each real model and runner, started when it is first wanted."""
    with ExitStack() as stack:
        yield cache(
            lambda source, runner: stack.enter_context(serving(load_model(source, runner=runner)))
        )


@pytest.fixture(scope="module")
def runner():
    """A module whose tests hold on every runner is marked `ON_EACH_RUNNER`."""
    return "cpu"


@pytest.fixture
def small(real_server, runner):
    return real_server(SMALL, runner)


@pytest.fixture
def granite(real_server, runner):
    return real_server(DEFAULT_MODEL, runner)


@pytest.fixture(scope="session")
def retrieval():
    """A server with the real models `embed` and `rerank`."""
    sources = {"embed": EMBEDDER, "rerank": RERANKER}
    with serving({name: load_model(each, threads=1) for name, each in sources.items()}) as server:
        yield server


@pytest.fixture
def upstream(stack):
    return lambda reply: stack.enter_context(in_thread(Scripted(reply).listening()))


@pytest.fixture
def gateway(stack, upstream):
    """Starts a gateway in front of a scripted upstream, which is then its `upstream`."""

    def start(reply, config=None, **settings):
        behind = upstream(reply)
        models = {"model": {"upstream": behind.url, **settings}}
        server = stack.enter_context(serving(models=models, **(config or {})))
        server.upstream = behind
        return server

    return start


@pytest.fixture
def detector(stack):
    return lambda **options: stack.enter_context(in_thread(DetectorServer(**options).listening()))


@pytest.fixture(scope="module")
def own_cache(tmp_path_factory):
    """Keeps throwaway models out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LASTWORD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def redis(tmp_path_factory):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    path = tmp_path_factory.mktemp("r") / "socket"
    command = ["redis-server", "--port", "0", "--unixsocket", path, "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        eventually(path.exists)
        process.config = {"redis": f"unix://{path}"}
        yield process
        process.kill()


@pytest.fixture(params=["memory", "redis"])
def store(request):
    """The part of a config that chooses the store."""
    return request.getfixturevalue("redis").config if request.param == "redis" else {}


@pytest.fixture
def certificate(tmp_path):
    """The paths of a self-signed certificate for 127.0.0.1, and of its key."""
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificate")
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    return cert, key
