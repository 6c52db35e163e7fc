"""The commands for a model in any language: download a run's rows, and upload predictions."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from heldout.commands.common import AsJson, Read, RunId, Url, connect_client, parse_upload_options
from heldout.connection import parse_warnings
from heldout.display import print_message, print_warnings, show_json, show_rows
from heldout.output_directory import save_files

app = typer.Typer()

DEFAULT_DIRECTORY = Path("heldout-rows")


@app.command("rows", rich_help_panel="Models")
def download_rows(
    run_id: RunId,
    out: Annotated[Path, typer.Option(help="The directory for the two files.")] = DEFAULT_DIRECTORY,
    format: Annotated[
        Literal["csv", "parquet", "xlsx"], typer.Option(help="The format of the files.")
    ] = "csv",
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Save a run's training rows, and its other rows without labels, for a model of your own."""
    with connect_client(url) as client:
        run = client.get_run(run_id)
        responses = {
            f"{part}.{format}": run.fetch_rows(part, format) for part in ("training", "unlabelled")
        }
        save_files(out, {name: response.content for name, response in responses.items()})
    paths = [str(out / name) for name in responses]
    if as_json:
        show_json({"files": paths})
    else:
        print_message(f"Saved {' and '.join(paths)}")
        print_message(f"`heldout upload-predictions {run_id} FILE` takes the predictions.")
    warnings = (text for response in responses.values() for text in parse_warnings(response))
    print_warnings(list(dict.fromkeys(warnings)))


@app.command("upload-predictions", rich_help_panel="Models")
def upload_predictions(
    run_id: RunId,
    file: Annotated[
        Path, typer.Argument(help="`row_key`, and `probability_CLASS` columns or `prediction`.")
    ],
    name: Annotated[str | None, typer.Option(help="By default, the file's name.")] = None,
    read: Read = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Add a model to a run from its predictions for the unlabelled rows. This spends no look."""
    with connect_client(url) as client:
        model = client.get_run(run_id).send_predictions(file, name, **parse_upload_options(read))
    if as_json:
        show_json(model)
    else:
        scores = [
            {"metric": column.removeprefix("validation_"), "validation": value}
            for column, value in model["row"].items()
            if column.startswith("validation_")
        ]
        show_rows(scores)
        print_message(f"Model: {model['id']}")
        print_message(f"`heldout test {run_id} --model {model['id']}` tests it as the champion.")
    print_warnings(model["warnings"])
