"""`lastword check`."""

from typing import Annotated

import typer
from typer import Argument, Option

from lastword.cli.options import reported
from lastword.settings import CHECK_BUDGET


def check(
    url: Annotated[str, Argument(help="A base URL, with or without /v1.")],
    model: Annotated[
        str | None, Option(help="The model to ask.", show_default="the first one listed")
    ] = None,
    api_key: Annotated[
        str | None, Option(envvar="LASTWORD_CHECK_KEY", help="The endpoint's key.")
    ] = None,
    api: Annotated[
        list[str] | None,
        Option(help="chat, completions, messages or responses. Repeat it.", show_default="all"),
    ] = None,
    budget: Annotated[int, Option(min=1, help="The most output tokens to spend.")] = CHECK_BUDGET,
    contract_only: Annotated[
        bool, Option("--contract-only", help="Leave out lastword's stricter rules.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Find out how an OpenAI- or Anthropic-style server gets endings wrong."""
    from lastword.check.checker import Settings
    from lastword.check.report import check_and_report

    with reported():
        settings = Settings(url, model, api_key, tuple(api or ()), budget, contract_only)
        passed = check_and_report(settings, as_json=as_json)
    raise typer.Exit(0 if passed else 1)
