"""The commands that list, compare, cancel, rename and delete runs."""

from datetime import datetime
from typing import Annotated, Literal

import typer

from heldout.commands.common import AsJson, RunId, Url, connect_client, is_model_id
from heldout.connection import Json
from heldout.display import print_message, show_grid, show_json, show_rows

app = typer.Typer()

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]


@app.command("list", rich_help_panel="Runs")
def list_runs(
    name: Annotated[
        str | None, typer.Option(help="A part of the name, file name or target.")
    ] = None,
    state: Annotated[State | None, typer.Option(help="Only runs in this state.")] = None,
    dataset: Annotated[str | None, typer.Option(help="Only runs on this data set.")] = None,
    target: Annotated[str | None, typer.Option(help="Only runs that predict this.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The maximum number of runs to list.")] = 20,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List runs, the newest first."""
    with connect_client(url) as client:
        filters = {"name": name, "state": state, "dataset": dataset, "target": target}
        runs = client.connection.fetch_items("/v1/runs", limit, **filters)
    if as_json:
        show_json(runs)
    elif runs:
        show_rows([_build_run_row(run) for run in runs])
    else:
        print_message("There are no such runs.")


def _build_run_row(run: Json) -> Json:
    submitted_at = datetime.fromisoformat(run["created_at"]).astimezone()
    return {
        "id": run["id"],
        "state": run["state"],
        "name": run["name"],
        "file": None if run["dataset_name"] == run["name"] else run["dataset_name"],
        "target": run["spec"]["target"],
        "user": run["owner"] or None,
        "submitted": f"{submitted_at:%F %R}",
    }


@app.command("compare", rich_help_panel="Runs")
def compare_runs(
    ids: Annotated[list[str], typer.Argument(help="Two or more runs or models.")],
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Compare models, or the runs' best models. On one split, differences get paired intervals."""
    has_models = any(map(is_model_id, ids))
    with connect_client(url) as client:
        if has_models:
            models = (item if is_model_id(item) else client.get_run(item) for item in ids)
            comparison = client.model_comparison(*models)
        else:
            comparison = client.comparison(*ids)
    if as_json:
        show_json(comparison)
        return
    if has_models:
        _show_titled_grids(comparison["tables"])
    else:
        show_grid(comparison["table"])
        if comparison["same_validation_rows"]:
            print_message("The runs have the same validation rows.")
        if paired := comparison["paired"]:
            _show_titled_grids(paired["tables"])
    for note in comparison["notes"]:
        print_message(f"Note: {note}")


def _show_titled_grids(grids: list[Json]) -> None:
    for grid in grids:
        if grid["rows"]:
            print_message(f"\n{grid['title']}", "italic")
            show_grid(grid)


@app.command("cancel", rich_help_panel="Runs")
def cancel_run(run_id: RunId, as_json: AsJson = False, url: Url = None) -> None:
    """Stop a run, and keep what is done."""
    with connect_client(url) as client:
        run = client.get_run(run_id).cancel().status()
    if as_json:
        show_json(run)
        return
    progress_text = "{fits_done} of {fits_planned} fits".format(**run["progress"])
    print_message(f"Cancelled with {progress_text} done. `heldout resume {run_id}` does the rest.")


@app.command("rename", rich_help_panel="Runs")
def rename_run(
    run_id: RunId,
    name: Annotated[str, typer.Argument(help="The new name.")],
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Name a run."""
    with connect_client(url) as client:
        run = client.get_run(run_id).rename(name).status()
    if as_json:
        show_json(run)
    else:
        print_message(f"Run {run_id} is now '{name}'.")


@app.command("delete", rich_help_panel="Runs")
def delete_run(run_id: RunId, as_json: AsJson = False, url: Url = None) -> None:
    """Delete a run with its models and results. Its look stays in the ledger."""
    with connect_client(url) as client:
        client.get_run(run_id).delete()
    if as_json:
        show_json({"deleted": run_id})
    else:
        print_message(f"Run {run_id} is deleted.")
