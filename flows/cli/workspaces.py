"""Commands that work on a workspace. Those that train start a Prefect flow."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from lrpipe.compute import storage
from lrpipe.errors import counted, listed, printable
from lrpipe.options.parsing import given_options, make_settings

from .options import TRAINING, as_json, config, example, print_json, settings_options

resources = settings_options(("memory", "threads", "scheduler"))


def _workspace_command(*examples: str) -> Callable[[Callable[..., Any]], click.Command]:
    """A command whose first argument is a workspace, and which takes --json."""
    return lambda function: as_json(click.command(epilog=example(*examples))(click.argument("workspace")(function)))


def _show(as_json: bool, facts: object, text: str) -> None:
    if as_json:
        print_json(facts)
    else:
        click.echo(text)


def _start(flow: str, as_json: bool, **parameters: Any) -> int:
    from .. import pipeline
    from ..embedded_server import prefect_api

    with prefect_api():
        result = getattr(pipeline, flow)(**parameters)
    summary = result.pop("summary")
    _show(as_json, result, summary)
    return 3 if result["status"] == "held" or result["drops"]["quarantined"] else 0


def _retrain(workspace: str, as_json: bool, **parameters: Any) -> int:
    from lrpipe.workspace.folder import Workspace

    Workspace(workspace).read()  # so that a wrong path is reported before Prefect starts
    return _start("retrain", as_json, workspace=storage.absolute(workspace), **parameters)


@click.command(epilog=example("lrpipe demo"))
@click.option("--folder", default="lrpipe-demo", help="Where its data and workspace go. Default: lrpipe-demo.")
@as_json
def demo(folder: str, as_json: bool) -> int:
    """Run the whole pipeline on the 2013 New York flights."""
    from ..demo import OPTIONS, write_monthly_drops

    data = Path(folder, "flights").absolute()
    write_monthly_drops(data)
    return _start("train", as_json, data=[str(data)], workspace=str(data.with_name("workspace")), **OPTIONS)


@click.command(epilog=example("lrpipe run trips/ --workspace ws --target tip --exclude total"))
@click.argument("data", nargs=-1, required=True)
@click.option("--workspace", metavar="WS", required=True, help="A folder or s3:// URL for rows and models.")
@settings_options(name for name in TRAINING if name != "scratch")
@config
@as_json
def run(data: tuple[str, ...], workspace: str, as_json: bool, **options: Any) -> int:
    """Ingest, shuffle, train, evaluate and publish.

    DATA is a file, a folder, a glob or a URL. The workspace remembers it and the options. Options given
    without --target or --formula change the remembered ones.
    """
    entries = [storage.absolute(entry) for entry in data]
    given = given_options(options)
    if "target" in given or "formula" in given:
        make_settings(given)  # so that a slip is reported before Prefect starts, as is a wrong path
    from lrpipe.readers.files import find_files

    find_files(entries)
    return _start("train", as_json, data=entries, workspace=storage.absolute(workspace), **given)


@_workspace_command("lrpipe retrain ws")
@resources
def retrain(workspace: str, as_json: bool, **options: Any) -> int:
    """Learn whatever is new or changed in a workspace's data."""
    return _retrain(workspace, as_json, **options)


@click.command(epilog=example("lrpipe serve ws --watch --cron '0 6 * * *'"))
@click.argument("workspace")
@click.option("--cron", metavar="EXPR", help="Retrain on this schedule, in local time.")
@click.option("--watch", is_flag=True, help="Retrain when a file arrives. The default without --cron.")
@click.option("--port", type=click.IntRange(0, 65535), help="Of the server that it starts. Default: 4200 if free.")
def serve(workspace: str, cron: str | None, watch: bool, port: int | None) -> None:
    """Keep retraining, on a schedule or as files arrive."""
    from ..deployments import serve

    serve(workspace, cron, watch or cron is None, port, click.echo)


@_workspace_command("lrpipe status ws")
def status(workspace: str, as_json: bool) -> None:
    """Show a workspace's drops and versions."""
    from lrpipe.report.terminal import status_summary
    from lrpipe.workspace import admin, folder

    found = admin.status(folder.Workspace(workspace))
    _show(as_json, found, status_summary(found))


@_workspace_command("lrpipe verify ws")
def verify(workspace: str, as_json: bool) -> None:
    """Check every checksum in a workspace."""
    from lrpipe.workspace import admin, folder

    counts = admin.verify(folder.Workspace(workspace))
    intact = ", ".join(counted(count, name[:-1]) for name, count in counts.items())
    _show(as_json, counts, f"All is intact: {intact}.")


@_workspace_command("lrpipe accept ws trips-2024-03.csv")
@click.argument("drop")
@resources
def accept(workspace: str, drop: str, as_json: bool, **options: Any) -> int:
    """Let a waiting or forgotten drop in, and retrain.

    DROP is its path relative to DATA, or a folder or quoted glob of them.
    A drop whose stored rows are damaged is read again.
    """
    return _retrain(workspace, as_json, accept=drop, **options)


@_workspace_command("lrpipe forget ws trips-2024-03.csv")
@click.argument("drop")
@resources
def forget(workspace: str, drop: str, as_json: bool, **options: Any) -> int:
    """Delete a drop's stored rows, and retrain without it.

    Its file is not touched, and that content stays out until it is accepted.
    """
    return _retrain(workspace, as_json, forget=drop, **options)


@_workspace_command("lrpipe rollback ws", "lrpipe rollback ws 3")
@click.argument("version", type=int, required=False)
def rollback(workspace: str, version: int | None, as_json: bool) -> None:
    """Make another version live, and set aside the drops that it lacks.

    By default, the one before the live version. A held version can be made live this way too.
    """
    from lrpipe.report.terminal import how_to_settle
    from lrpipe.workspace import admin, folder

    done = admin.rollback(folder.Workspace(workspace), version)
    lines = [f"Version {done['version']} is live in {printable(workspace)}."]
    if names := done["set_aside"]:
        lines += [f"Set aside: {listed(names)}.", how_to_settle(workspace, names[0])]
    _show(as_json, done, "\n".join(lines))


@_workspace_command("lrpipe prune ws --keep-versions 3")
@click.option("--keep-versions", type=click.IntRange(1), default=10, metavar="N", help="Default: 10, and the live one.")
def prune(workspace: str, keep_versions: int, as_json: bool) -> None:
    """Delete old versions, and the stored rows of drops outside the window."""
    from lrpipe.workspace import admin, folder

    done = admin.prune(folder.Workspace(workspace), keep_versions)
    rows = f"{counted(done['rows'], 'stored row')} of {counted(len(done['drops']), 'drop')}"
    _show(as_json, done, f"Deleted {counted(len(done['versions']), 'version')}, and {rows}.")


FIRST = [demo, run, retrain, serve]
LATER = [status, verify, accept, forget, rollback, prune]
