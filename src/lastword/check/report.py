"""The checker's progress bar, table and JSON."""

import asyncio
from collections import Counter, defaultdict

import msgspec
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from lastword.check.checker import Findings, Result, Settings, Status, run
from lastword.check.endpoint import BUDGET_SPENT
from lastword.check.probes.probe import Rule

_STYLES = {Status.PASS: "green", Status.FAIL: "bold red", Status.SKIPPED: "dim"}
_TITLES = {Rule.CONTRACT: "The API's own contract", Rule.STRICT: "lastword's stricter rules"}
_MAX_CURL_CHARACTERS = 2000


def check_and_report(settings: Settings, *, as_json: bool) -> bool:
    """Print the findings. Return True if the budget sufficed, a probe passed and none failed."""
    findings = _run_with_progress_bar(settings)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(findings).decode()))
    else:
        _print_findings(Console(markup=False, highlight=False, emoji=False), findings)
    statuses = {result.status for result in findings.results}
    within_budget = all(result.reason != BUDGET_SPENT for result in findings.results)
    return within_budget and Status.PASS in statuses and Status.FAIL not in statuses


def _run_with_progress_bar(settings: Settings) -> Findings:
    stderr = Console(stderr=True)
    notice = f"This spends at most {settings.budget:,} output tokens."
    stderr.print(notice, style="dim", highlight=False)
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task("Probing", total=None)

        def show_progress(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)

        return asyncio.run(run(settings, show_progress))


def _print_findings(console: Console, findings: Findings) -> None:
    by_title = {}
    for rule, title in _TITLES.items():
        if results := [result for result in findings.results if result.rule is rule]:
            by_title[title] = results

    _print(console, f"{findings.model} at {findings.url}", "bold")
    for title, results in by_title.items():
        console.print(_table(title, results))
    _print_skipped(console, findings)
    for result in findings.results:
        if result.status is Status.FAIL:
            _print_failure(console, result)
    _print(console, "")
    for title, results in by_title.items():
        counts = Counter(result.status for result in results)
        totals = ", ".join(f"{counts[status]} {status}" for status in Status)
        _print(console, f"{title}: {totals}", "bold")
    _print(console, f"{findings.tokens_spent:,} output tokens were spent.", "dim")


def _print_skipped(console: Console, findings: Findings) -> None:
    for api, why in findings.unchecked.items():
        _print(console, f"Not checked: {api}, since {why}", "dim")
    skipped: defaultdict[tuple[str, str | None], list[str]] = defaultdict(list)
    for result in findings.results:
        if result.status is Status.SKIPPED:
            skipped[result.api, result.reason].append(result.probe)
    for (api, reason), probes in skipped.items():
        _print(console, f"Skipped on {api}, since {reason}: {', '.join(probes)}", "dim")


def _print_failure(console: Console, result: Result) -> None:
    heading = f"{result.probe} on {result.api} ({result.rule}): {result.claim}"
    _print(console, f"\n{heading}", "bold red")
    _print(console, f"  {result.reason}")
    _print(console, f"  expected: {result.expected}")
    _print(console, f"  actual:   {result.actual}")
    if len(result.curl or "") > _MAX_CURL_CHARACTERS:
        _print(console, "  The curl command is too long to show here. --json has it.", "dim")
    else:
        _print(console, f"  {result.curl}", "dim")


def _print(console: Console, text: str, style: str = "") -> None:
    """Control characters are replaced, so that text from a server cannot steer the terminal."""
    safe = "".join(char if char.isprintable() or char == "\n" else "\ufffd" for char in text)
    console.print(safe, style=style, soft_wrap=True)


def _table(title: str, results: list[Result]) -> Table:
    """A row for each probe, and a column for each API."""
    apis = list(dict.fromkeys(result.api for result in results))
    rows: defaultdict[str, dict[str, Text]] = defaultdict(dict)
    for result in results:
        rows[result.probe][result.api] = Text(result.status, _STYLES[result.status])
    table = Table(title, *apis, box=box.SIMPLE_HEAD)
    for probe, cells in rows.items():
        table.add_row(probe, *(cells.get(api, "") for api in apis))
    return table
