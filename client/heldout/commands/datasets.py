"""The commands for data sets."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from heldout.commands.common import (
    AsJson,
    MaxLooks,
    Parent,
    Read,
    Url,
    connect_client,
    parse_upload_options,
)
from heldout.connection import Json
from heldout.display import print_message, show_json, show_rows

app = typer.Typer()

MAX_PRINTED_COLUMNS = 50


@app.command("upload", rich_help_panel="Data sets")
def upload_dataset(
    file: Annotated[Path, typer.Argument(help="A table, or a directory, zip or npz of images.")],
    read: Read = None,
    parent: Parent = None,
    max_looks: MaxLooks = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Store a file and show how it was read, without starting a run."""
    options = parse_upload_options(read, parent=parent, max_looks=max_looks)
    with connect_client(url) as client:
        dataset = client.upload(file, **options)
    if as_json:
        show_json(dataset)
        return
    show_rows(dataset["columns"][:MAX_PRINTED_COLUMNS])
    for note in dataset["reading"]["notes"]:
        print_message(f"Note: {note}")
    print_message(
        f"Data set {dataset['id']}: {dataset['rows']:,} rows, {len(dataset['columns']):,} columns."
    )


@app.command("preview", rich_help_panel="Data sets")
def preview_dataset(
    dataset: Annotated[str, typer.Argument(help="A data set's id, or a built-in name.")],
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show a table's first rows as they were parsed, without those that a run has sealed."""
    with connect_client(url) as client:
        preview = client.preview(dataset)
    if as_json:
        show_json(preview)
    elif preview["rows"]:
        types = preview["types"][:MAX_PRINTED_COLUMNS]
        indices = [index for index, column_type in enumerate(types) if column_type != "image"]
        names, rows = preview["columns"], [row["cells"] for row in preview["rows"]]
        show_rows([{names[index]: cells[index] for index in indices} for cells in rows])
    else:
        print_message("Every row of this data set is sealed.")


@app.command("datasets", rich_help_panel="Data sets")
def list_datasets(as_json: AsJson = False, url: Url = None) -> None:
    """List the stored data sets, the newest first, including the files that `run` uploaded."""
    with connect_client(url) as client:
        datasets = client.connection.fetch_items("/v1/datasets")
    if as_json:
        show_json(datasets)
    elif datasets:
        show_rows([_build_dataset_row(dataset) for dataset in datasets])
    else:
        print_message("There are no data sets.")


def _build_dataset_row(dataset: Json) -> Json:
    stored_bytes = dataset["stored_bytes"]
    return {
        "id": dataset["id"],
        "name": dataset["name"],
        "rows": dataset["rows"],
        "columns": len(dataset["columns"]),
        "KiB": None if stored_bytes is None else round(stored_bytes / 1024),
        "user": dataset["owner"] or None,
        "uploaded": f"{datetime.fromisoformat(dataset['created_at']).astimezone():%F %R}",
    }


@app.command("delete-dataset", rich_help_panel="Data sets")
def delete_datasets(
    dataset_ids: Annotated[list[str], typer.Argument(help="Ids, as `heldout datasets` lists.")],
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Delete uploads. Their runs keep their own copy of the rows, and their ledgers stay."""
    with connect_client(url) as client:
        for dataset_id in dataset_ids:
            client.delete_dataset(dataset_id)
            if not as_json:
                print_message(f"Data set {dataset_id} is deleted.")
    if as_json:
        show_json({"deleted": dataset_ids})


@app.command("ledger", rich_help_panel="Data sets")
def show_ledger(
    dataset: Annotated[str, typer.Argument(help="A data set's id, or a built-in name.")],
    max_looks: MaxLooks = None,
    no_cap: Annotated[bool, typer.Option("--no-cap", help="Remove the cap.")] = False,
    user: Annotated[str | None, typer.Option(help="For administrators: whose ledger.")] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show the test evaluations that a table has had, in all runs and uploads."""
    if no_cap and max_looks is not None:
        raise typer.BadParameter(
            "--no-cap and --max-looks are mutually exclusive.", param_hint="--no-cap"
        )
    with connect_client(url) as client:
        sets_cap = no_cap or max_looks is not None
        ledger = (
            client.cap_looks(dataset, max_looks, user) if sets_cap else client.ledger(dataset, user)
        )
    if as_json:
        show_json(ledger)
        return
    if ledger["looks"]:
        show_rows(ledger["looks"])
    cap_text = "no cap" if ledger["max_looks"] is None else f"a cap of {ledger['max_looks']}"
    print_message(
        f"Test evaluations: {len(ledger['looks'])}, with {cap_text}. Of {ledger['rows']:,} rows, "
        f"{ledger['rows_tested']:,} were tested on, {ledger['rows_used']:,} trained or validated "
        "on."
    )
