"""The checker's progress bar, table and JSON."""

import asyncio
from collections import Counter, defaultdict

import msgspec
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from lastword.check.checker import Findings, Outcome, Settings, Status, run
from lastword.check.endpoint import BUDGET_SPENT
from lastword.check.probes.probe import Rule

_STYLES = {Status.PASS: "green", Status.FAIL: "bold red", Status.SKIPPED: "dim"}
_TITLES = {Rule.CONTRACT: "The API's own contract", Rule.STRICT: "lastword's stricter rules"}


def check_and_report(settings: Settings, *, as_json: bool) -> bool:
    """Returns whether the server could be checked, and nothing failed."""
    errors = Console(stderr=True)
    errors.print(
        f"This spends at most {settings.budget:,} output tokens.", style="dim", highlight=False
    )
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Probing", total=None)
        findings = asyncio.run(
            run(settings, lambda done, of: bar.update(task, completed=done, total=of))
        )
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(findings).decode()))
    else:
        _show(findings, Console(markup=False, highlight=False, emoji=False))
    statuses = {result.status for result in findings.results}
    finished = all(result.reason != BUDGET_SPENT for result in findings.results)
    return finished and Status.PASS in statuses and Status.FAIL not in statuses


def _show(findings: Findings, console: Console) -> None:
    def say(text: str, style: str = "") -> None:
        """A server's words cannot steer the terminal."""
        safe = "".join(c if c.isprintable() or c == "\n" else "\ufffd" for c in text)
        console.print(safe, style=style, soft_wrap=True)

    say(f"{findings.model} at {findings.url}", "bold")
    by_rule = {rule: [r for r in findings.results if r.rule is rule] for rule in Rule}
    for rule, results in by_rule.items():
        if results:
            console.print(_table(_TITLES[rule], results))
    skipped: defaultdict[tuple[str, str | None], list[str]] = defaultdict(list)
    for result in findings.results:
        if result.status is Status.SKIPPED:
            skipped[result.api, result.reason].append(result.probe)
    for api, why in findings.unchecked.items():
        say(f"Not checked: {api}, since {why}", "dim")
    for (api, reason), names in skipped.items():
        say(f"Skipped on {api}, since {reason}: {', '.join(names)}", "dim")
    for result in findings.results:
        if result.status is Status.FAIL:
            say(f"\n{result.probe} on {result.api} ({result.rule}): {result.claim}", "bold red")
            say(f"  {result.reason}\n  expected: {result.expected}\n  actual:   {result.actual}")
            say(f"  {result.curl}", "dim")
    say("")
    for rule, results in by_rule.items():
        counts = Counter(result.status for result in results)
        if results:
            say(
                f"{_TITLES[rule]}: " + ", ".join(f"{counts[each]} {each}" for each in Status),
                "bold",
            )
    say(f"{findings.tokens_spent:,} output tokens were spent.", "dim")


def _table(title: str, results: list[Outcome]) -> Table:
    apis = list(dict.fromkeys(result.api for result in results))
    table = Table(title, *apis, box=box.SIMPLE_HEAD)
    cells = {(r.probe, r.api): Text(r.status, _STYLES[r.status]) for r in results}
    for probe in dict.fromkeys(result.probe for result in results):
        table.add_row(probe, *(cells.get((probe, api), "") for api in apis))
    return table
