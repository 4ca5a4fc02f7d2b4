"""`lastword models`."""

from typing import Annotated

import typer
from typer import Argument, Context, Option

from lastword.cli.hints import Command, Group
from lastword.cli.options import (
    Adapter,
    PrecisionFlag,
    RunnerFlag,
    Trust,
    given,
    printable,
    reported,
)

app = typer.Typer(cls=Group, help="List, pull and remove the models on this machine.")


@app.callback(invoke_without_command=True)
def _list_by_default(context: Context) -> None:
    if not context.invoked_subcommand:
        list_models()


@app.command("list")
def list_models() -> None:
    """Show what is downloaded and what is packed, with sizes."""
    from rich.filesize import decimal

    from lastword.checkpoints.inventory import holdings

    rows = [("NAME", "DOWNLOADED", "PACKED")]
    for each in holdings():
        packed = (f"{decimal(size)} {form}" for form, size in sorted(each.packed_bytes.items()))
        downloaded = decimal(each.downloaded_bytes) if each.downloads else "-"
        rows.append((printable(each.name), downloaded, ", ".join(map(str.strip, packed)) or "-"))
    width = max(len(name) for name, _, _ in rows)
    typer.echo("\n".join(f"{name:{width}}  {size:>10}  {packed}" for name, size, packed in rows))


@app.command(cls=Command)
def pull(
    model: Annotated[str, Argument(help="Any name that lastword serve takes.")],
    download_only: Annotated[
        bool, Option("--download-only", help="Do not pack it, or check that it runs here.")
    ] = False,
    adapter: Adapter = None,
    precision: PrecisionFlag = None,
    runner: RunnerFlag = None,
    trust_remote_code: Trust = False,
) -> None:
    """Download and pack a model, so that its next start is quick and needs no network."""
    from lastword.checkpoints import open_checkpoint
    from lastword.library.generator import Generator

    settings = given(
        adapter=adapter, precision=precision, runner=runner, trust_remote_code=trust_remote_code
    )
    with reported():
        if download_only:
            open_checkpoint(model, adapter).weight_files()
        else:
            Generator(model, **settings).close()
    typer.echo(f"{model} is {'downloaded' if download_only else 'ready'}.")


@app.command()
def remove(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="As listed.")],
    packed_only: Annotated[bool, Option("--packed-only", help="Keep the download.")] = False,
) -> None:
    """Delete a model's download and packed weights. Your own folders and files are never deleted."""
    from rich.filesize import decimal

    from lastword.checkpoints import inventory

    with reported():
        # All names are looked up first, so that a typo in one removes nothing.
        found = {each.name: each for name in models for each in inventory.named(name)}
        for name, holding in found.items():
            freed = inventory.remove(holding, keeps_download=packed_only)
            typer.echo(f"{printable(name)}: {decimal(freed)} freed.")
