"""`lastword chat`."""

from lastword.cli.options import (
    Adapter,
    ChatTemplate,
    Device,
    Model,
    PrecisionFlag,
    RunnerFlag,
    Threads,
    Trust,
    given,
    reported,
)
from lastword.settings import DEFAULT_MODEL


def chat(
    model: Model = None,
    adapter: Adapter = None,
    runner: RunnerFlag = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    precision: PrecisionFlag = None,
    threads: Threads = None,
    chat_template: ChatTemplate = None,
) -> None:
    """Talk to a model in the terminal."""
    from lastword.cli.terminal import converse
    from lastword.library.generator import Generator

    name = model or adapter or DEFAULT_MODEL
    settings = given(
        adapter=adapter,
        runner=runner,
        device=device,
        trust_remote_code=trust_remote_code,
        precision=precision,
        threads=threads,
        chat_template=chat_template,
    )
    with reported(), Generator(name, **settings) as generator:
        converse(generator, name)
