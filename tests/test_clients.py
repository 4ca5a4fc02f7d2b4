"""Other people's clients, unpatched, on the default model. Each is imported where it is used."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from pydantic import BaseModel

from tests.support.commands import served
from tests.support.manual import ROOT, blocks, run_python
from tests.support.tiny import PASSAGE

pytestmark = pytest.mark.clients
RECIPES = ROOT / "docs/clients.md"
NODE_PROJECT = ROOT / "tests/vercel"
WEATHER = "What is the weather in the city of Oslo?"


class Person(BaseModel):
    name: str
    age: int


def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"{city} has 14 degrees"


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name in (
        "OPENAI_AGENTS_DISABLE_TRACING",
        "HF_HUB_DISABLE_TELEMETRY",
        "HF_DATASETS_OFFLINE",
    ):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.mark.parametrize("code", [c for c in blocks("python", RECIPES) if "llama_index" not in c])
def test_a_recipe_runs(code, granite, capsys):
    run_python(code, granite.url)
    assert capsys.readouterr().out.strip()


def test_llamaindex_embeds_reranks_and_answers_from_one_server(tmp_path, monkeypatch, capsys):
    (code,) = (each for each in blocks("python", RECIPES) if "llama_index" in each)
    (tmp_path / "rag.toml").write_text(blocks("toml", ROOT / "docs/embeddings.md")[0])
    (tmp_path / "documents").mkdir()
    facts = {
        "office": "The office opens at nine. The wifi password is tangerine-42.",
        "guests": "Guests sign in at the desk, and may not use the printers.",
        "logins": "Change the password of your laptop every year.",
        "passage": PASSAGE * 2,
    }
    for name, text in facts.items():
        (tmp_path / f"documents/{name}.txt").write_text(text)
    with served("--config", tmp_path / "rag.toml") as server:
        monkeypatch.chdir(tmp_path)
        run_python(code, server.url)
        counts = server.metrics()
    printed = capsys.readouterr().out
    assert "tangerine-42" in printed and printed.endswith("office.txt\n")
    assert all(counts["tokens_total", "prompt", name] for name in ("embed", "rerank", "chat"))


def test_langchain_embeds(retrieval):
    from langchain_openai import OpenAIEmbeddings

    options = {"base_url": f"{retrieval.url}/v1", "api_key": "dummy", "model": "embed"}
    embeddings = OpenAIEmbeddings(check_embedding_ctx_length=False, **options)
    assert embeddings.embed_documents(["Hi", "Oslo"])[1] == embeddings.embed_query("Oslo")


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_langchain(granite, api):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    options = {"model": "any", "api_key": "dummy", "temperature": 0, "max_tokens": 100}
    model = (
        ChatAnthropic(base_url=granite.url, **options)
        if api == "messages"
        else ChatOpenAI(
            base_url=f"{granite.url}/v1", use_responses_api=api == "responses", **options
        )
    )
    assert (
        "".join(chunk.text for chunk in model.stream("Say hello."))
        == model.invoke("Say hello.").text
    )
    structured = model.with_structured_output(Person, method="json_schema")
    assert structured.invoke("Ada is 36.") == Person(name="Ada", age=36)
    bound = model.bind_tools([weather := tool(get_weather)])
    first, *rest = bound.stream(WEATHER)
    (call,) = (called := sum(rest, first)).tool_calls
    assert "14" in bound.invoke([WEATHER, called, weather.invoke(call)]).text
    with pytest.raises(ContextOverflowError):
        model.invoke("word " * 40_000)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_pydantic_ai(granite, api):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        model = AnthropicModel(
            "any", provider=AnthropicProvider(base_url=granite.url, api_key="dummy")
        )
    else:
        kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
        model = kind("any", provider=OpenAIProvider(base_url=f"{granite.url}/v1", api_key="dummy"))
    settings = {"model_settings": {"extra_body": {"temperature": 0}, "max_tokens": 100}}

    async def run():
        recorded = await Agent(model, output_type=Person, **settings).run("Ada is 36. Record her.")
        assert recorded.output == Person(name="Ada", age=36)
        async with Agent(model, tools=[get_weather], **settings).run_stream(WEATHER) as stream:
            assert "14" in await stream.get_output()

    asyncio.run(run())


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_agents_sdk(granite, api):
    import agents
    from openai import AsyncOpenAI

    kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
    model = kind("any", AsyncOpenAI(base_url=f"{granite.url}/v1", api_key="dummy"))

    def agent(limit=100, **options):
        settings = agents.ModelSettings(temperature=0, max_tokens=limit)
        return agents.Agent("helper", model=model, model_settings=settings, **options)

    async def run():
        tools = [agents.function_tool(get_weather)]
        streamed = agents.Runner.run_streamed(agent(tools=tools), WEATHER)
        names = [getattr(event, "name", None) async for event in streamed.stream_events()]
        assert "tool_output" in names and "14" in streamed.final_output
        recorded = await agents.Runner.run(agent(output_type=Person), "Ada is 36.")
        assert recorded.final_output == Person(name="Ada", age=36)
        if api == "responses":
            with pytest.raises(agents.ModelBehaviorError):
                await agents.Runner.run(agent(14, tools=tools), WEATHER)

    asyncio.run(run())


def run_node(code, url):
    if not (shutil.which("node") and (NODE_PROJECT / "node_modules").exists()):
        pytest.skip("needs Node.js, and the packages that `make test-clients` installs")
    code = code.replace("http://127.0.0.1:8000", url)
    command = ["node", "--input-type=module"]
    return subprocess.check_output(command, input=code, text=True, cwd=NODE_PROJECT)


@pytest.mark.parametrize("code", blocks("js", RECIPES))
def test_a_javascript_recipe_runs(code, granite):
    assert "14" in run_node(code, granite.url)


def test_the_vercel_ai_sdk_holds_a_tool_conversation_by_item_reference(granite):
    printed = run_node((NODE_PROJECT / "conversation.mjs").read_text(), granite.url)
    conversations = json.loads(printed)
    assert list(conversations) == ["whole", "streamed"]
    for turns in conversations.values():
        assert [turn["cities"] for turn in turns] == [["Oslo"], ["Rome"], ["Cairo"]]
        assert [re.search(r"\d+", turn["text"])[0] for turn in turns] == ["14", "23", "35"]
        assert 0 < turns[1]["references"] < turns[2]["references"]


def test_lm_eval_scores_and_generates(granite, tmp_path):
    (command,) = (code for code in blocks("sh", RECIPES) if code.startswith("lm_eval"))
    command = re.sub(r"http://[\d.:]+", granite.url, command.strip())
    own = {"HF_DATASETS_CACHE": str(tmp_path / "data"), "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        f"{sys.executable} -m {command} --output_path {tmp_path}",
        shell=True,
        check=True,
        cwd=ROOT,
        env=os.environ | own,
    )
    results = json.loads(next(tmp_path.rglob("results*.json")).read_text())["results"]
    assert results["capitals_choose"]["acc,none"] == 1
    assert results["capitals_write"]["exact_match,none"] == 1
