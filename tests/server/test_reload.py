"""SIGHUP, and models that are loaded at first use and unloaded when idle."""

import asyncio
import gc
import signal
import threading
import weakref

import pytest

from lastword.backends.registry import Entry, Registry
from lastword.core.errors import ModelError, RequestError
from lastword.settings import Policy
from tests.conftest import SMALL
from tests.support.commands import log_until, served
from tests.support.scripted import scripted
from tests.support.serving import HI
from tests.support.upstreams import chat_reply, delta

CHAT = "/v1/chat/completions"


def reload(server, path, text):
    path.write_text(text)
    server.process.send_signal(signal.SIGHUP)
    return log_until(server, "reloaded", "reload failed")


def answer(server, key="dummy", **fields):
    status, reply = server.call(CHAT, {"messages": HI} | fields, {"x-api-key": key})
    return reply["choices"][0]["message"]["content"] if status == 200 else status


def test_a_reload_changes_models_keys_and_detectors_but_not_a_running_stream(
    tmp_path, upstream, detector
):
    path, key = tmp_path / "c.toml", tmp_path / "key"
    release = threading.Event()

    def slowly():
        yield delta("It began. ")
        while not release.is_set():
            yield 0.01
        yield from chat_reply("Then a plum fell.")

    def config(url, table):
        return (
            f'[models.m]\nupstream = "{url}"\ndetectors = {{output = ["d"]}}\n'
            f'[detectors.d]\naction = "redact"\n{table}\n[keys.team]\nkey_file = "{key}"\n'
        )

    key.write_text("dummy")
    path.write_text(config(upstream(slowly()).url, f'kind = "remote"\nurl = "{detector().url}"'))
    with served("--config", path) as server:
        stream = server.openai.chat.completions.create(model="m", messages=HI, stream=True)
        key.write_text("rotated")
        new = config(upstream(chat_reply("A plum.")).url, 'kind = "words"\nwords = ["plum"]')
        assert "reloaded" in reload(server, path, new)
        assert (answer(server), answer(server, "rotated")) == (401, "A [REDACTED].")
        release.set()
        choices = [chunk.choices[0] for chunk in stream]
        assert "".join(c.delta.content or "" for c in choices) == "It began. Then a plum fell."
        assert choices[-1].finish_reason == "stop"


def test_a_bad_file_changes_nothing_and_says_why(tmp_path, upstream):
    path = tmp_path / "c.toml"
    keys = '[keys.team]\nkey_env = "TEAM_KEY"\nrequests_per_minute = 100\n'
    old, new = (f'[models.m]\nupstream = "{upstream(chat_reply(t)).url}"\n' for t in "ab")
    path.write_text(keys + old)
    with served("--config", path, TEAM_KEY="dummy") as server:
        for text, why in [
            ("[models", "line 1"),
            (keys, "no model"),
            (new, "no key would be left"),
            (keys + new + "detectors = {input = ['absent']}", "models.m.detectors.input"),
            (keys + new + "[keys.b]\nkey_env = 'ABSENT'", "keys.b.key_env"),
            (keys + new + f"[models.local]\nsource = '{tmp_path}'", str(tmp_path)),
        ]:
            logged = reload(server, path, text + "\n")
            assert "reload failed" in logged and why in logged
            assert (answer(server), answer(server, "wrong")) == ("a", 401)
        logged = reload(server, path, "drain_seconds = 1\n" + keys + new)
        assert "need a restart settings=drain_seconds" in logged and answer(server) == "b"


def test_every_worker_reloads_and_none_takes_a_bad_file(tmp_path, upstream, redis):
    path = tmp_path / "c.toml"
    old, new = (f'[models.m]\nupstream = "{upstream(chat_reply(t)).url}"\n' for t in "ab")
    long = f"[detectors.d]\nkind = 'words'\nwords = {[f'{n:x>90}' for n in range(1500)]}\n"
    path.write_text(old)
    with served("--config", path, "--workers", 2, "--redis", redis.config["redis"]) as server:
        log_until(server, "ready")
        assert "for a gateway" in reload(server, path, new + "[models.l]\nsource = 'x'")
        assert {answer(server) for _ in range(12)} == {"a"}
        reload(server, path, new + long)  # It is more than a pipe holds.
        log_until(server, "reloaded")
        assert {answer(server) for _ in range(12)} == {"b"}
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_a_real_model_loads_at_first_use_survives_a_reload_and_unloads(tmp_path):
    path = tmp_path / "c.toml"
    table = f'[models.m]\nsource = "{SMALL}"\nthreads = 1\nidle_seconds = 1\n'
    path.write_text(table)
    with served("--config", path) as server:
        assert server.call("/ready")[0] == 200
        assert server.call("/v1/models/m")[1]["max_model_len"] is None
        options = {"max_tokens": 8, "temperature": 0}
        first = answer(server, **options)
        logged = reload(server, path, table + "detectors = {input = ['pii']}")
        assert answer(server, **options) == first
        logged += log_until(server, "model unloaded")
        assert logged.count("model loaded") == 1 and logged.count("request complete") == 2
        assert answer(server, **options) == first


class Loads:
    """A loader that remembers its models, without keeping them."""

    def __init__(self):
        self.models, self.failure = [], None
        self.may_finish = threading.Event()
        self.may_finish.set()

    def __call__(self):
        self.may_finish.wait()
        if self.failure:
            raise self.failure
        model = scripted("a")
        self.models.append(weakref.ref(model))
        return model

    def registry(self, idle_seconds=None):
        return Registry({"m": Entry(self, Policy(), idle_seconds)})

    async def until_freed(self):
        async with asyncio.timeout(20):
            while not self.models or any(model() for model in self.models):  # noqa: ASYNC110
                await asyncio.sleep(0.01)


async def use(registry, seconds=0):
    async with registry.lease("m") as lease:
        await asyncio.sleep(seconds)
        assert lease.model.ready


def test_callers_share_one_load_and_only_an_unused_model_is_freed():
    async def check():
        loads = Loads()
        registry = loads.registry(idle_seconds=0.01)
        await asyncio.gather(use(registry), use(registry, 0.1), use(registry))
        assert len(loads.models) == 1
        gc.freeze()
        await loads.until_freed()
        gc.unfreeze()

    asyncio.run(check())


def test_a_failed_first_use_is_a_503_and_the_next_tries_again(caplog):
    async def check():
        loads = Loads()
        registry, loads.failure = loads.registry(idle_seconds=9), ModelError("no such folder")
        with pytest.raises(RequestError, match="could not be loaded") as failure:
            await use(registry)
        assert failure.value.status == 503 and "no such folder" in caplog.text
        loads.failure = None
        await use(registry)
        await registry.close()

    asyncio.run(check())


@pytest.mark.parametrize("removed", [False, True])
def test_a_load_that_nobody_waits_for_any_more_is_not_left_in_memory(removed):
    async def check():
        loads = Loads()
        loads.may_finish.clear()
        registry = loads.registry(idle_seconds=999 if removed else 0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(use(registry), 0.01)
        if removed:
            await registry.close()
        loads.may_finish.set()
        await loads.until_freed()

    asyncio.run(check())


@pytest.mark.parametrize(("died", "expected_loads"), [(False, 1), (True, 2)])
def test_an_unchanged_model_is_loaded_again_only_if_its_engine_died(died, expected_loads):
    async def check():
        loads = Loads()
        old, new = loads.registry(), loads.registry()
        await old.load()
        if died:
            await old.loaded["m"].close()
        new.take_over(old, ["m"])
        await new.load()
        await old.close()
        await use(new)
        assert len(loads.models) == expected_loads
        await new.close()

    asyncio.run(check())
