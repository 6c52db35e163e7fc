"""The commands that inspect, apply or export a model."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from heldout.client import Client
from heldout.commands.common import (
    AsJson,
    Read,
    Url,
    connect_client,
    is_model_id,
    parse_upload_options,
)
from heldout.connection import Json, parse_warnings
from heldout.display import print_message, print_warnings, show_file, show_json, show_rows
from heldout.errors import Refused, ServiceError
from heldout.run import Run
from heldout.served_model import Format, ServedModel

app = typer.Typer()

TestedModelId = Annotated[
    str, typer.Argument(help="A tested run's id, for its champion, or a model's.")
]
FittedModelId = Annotated[str, typer.Argument(help="A run's id, for its best model, or a model's.")]
OutputFile = Annotated[
    Path | None,
    typer.Option(help="Write all rows to this file: .parquet, .xlsx, .json, or else CSV."),
]
Limit = Annotated[int, typer.Option(min=1, help="The maximum number of rows in a printed table.")]
FORMATS_BY_SUFFIX: dict[str, Format] = {".parquet": "parquet", ".xlsx": "xlsx", ".json": "json"}


@app.command("predict", rich_help_panel="Models")
def predict_file(
    model: TestedModelId,
    file: Annotated[
        Path, typer.Argument(help="The rows as uploads take them, an image, or a directory.")
    ],
    coverage: Annotated[
        float | None,
        typer.Option(help="Add ranges or sets that hold the true value this often, such as 0.9."),
    ] = None,
    read: Read = None,
    out: OutputFile = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Predict on a file with a tested model, and print CSV."""
    if out and out.exists() and file.exists() and out.samefile(file):
        raise typer.BadParameter(f"This would overwrite the input, {file}.", param_hint="--out")
    options = parse_upload_options(read)
    with connect_client(url) as client:
        served_model = _resolve_model(client, model, _get_champion)
        format = _choose_format(out, as_json)
        response = served_model.send_rows(file, format, coverage=coverage, **options)
        if out:
            _write_file(out, response.content)
        else:
            show_file(response.content)
        print_warnings(
            response.json()["warnings"] if format == "json" else parse_warnings(response)
        )


@app.command("score", rich_help_panel="Models")
def score_file(
    model: TestedModelId,
    file: Annotated[Path, typer.Argument(help="Later rows, with the target column.")],
    read: Read = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Score a tested model on later labelled rows, beside its test scores."""
    options = parse_upload_options(read)
    with connect_client(url) as client:
        served_model = _resolve_model(client, model, _get_champion)
        scores = served_model.request_scores(file, **options)
    if as_json:
        show_json(scores)
    else:
        show_rows([_summarize_score(row) for row in scores["rows"]])
        print_message(f"{scores['row_count']:,} rows, with 95% intervals, for {served_model.id}.")
        for note in scores["notes"]:
            print_message(note)
    print_warnings(scores["warnings"])


def _summarize_score(row: Json) -> Json:
    """Shorten the names, so that the table fits a terminal."""
    return {name.replace("test_score", "test").removeprefix("score_"): row[name] for name in row}


@app.command("export", rich_help_panel="Models")
def export_model(
    model: TestedModelId,
    out: Annotated[Path | None, typer.Option(help="By default, MODEL_ID.safetensors.")] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Save a tested model as one file, which `heldout.load_model` runs with no service."""
    with connect_client(url) as client:
        served_model = _resolve_model(client, model, _get_champion)
        path = served_model.export(out or f"{served_model.id}.safetensors")
    if as_json:
        show_json({"model_id": served_model.id, "file": str(path)})
    else:
        print_message(f"Saved {path}")


@app.command("mistakes", rich_help_panel="Models")
def show_mistakes(
    model: FittedModelId,
    limit: Limit = 20,
    out: OutputFile = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show a model's predictions on the validation rows, the worst first."""
    with connect_client(url) as client:
        served_model = _resolve_model(client, model, Run.best_model)
        _output_table(served_model, "validation-predictions", limit, out, as_json)


@app.command("coefficients", rich_help_panel="Models")
def show_coefficients(
    model: FittedModelId,
    limit: Limit = 20,
    out: OutputFile = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show a linear model's weights, the largest first."""
    with connect_client(url) as client:
        served_model = _resolve_model(client, model, lambda run: run.best_model("linear"))
        _output_table(served_model, "coefficients", limit, out, as_json)


@app.command("explain", rich_help_panel="Models")
def explain_model(
    model: FittedModelId, limit: Limit = 10, as_json: AsJson = False, url: Url = None
) -> None:
    """Show a model's weak segments, doubtful labels and scores by class, on held-out rows."""
    with connect_client(url) as client:
        explanation = _resolve_model(client, model, Run.best_model).explain()
    if as_json:
        show_json(explanation)
        return
    metric = explanation["metric"]
    segments = [
        {"condition": row["condition"], "rows": row["row_count"]}
        | {metric: row["score"], f"{metric} elsewhere": row["score_elsewhere"]}
        for row in explanation["segments"]
    ]
    issue_count = explanation["label_issue_count"]
    print_message(f"On {explanation['checked_rows']:,} held-out rows.")
    for title, rows in (
        (f"Confirmed weak segments: {len(segments)}", segments),
        (f"Labels that may be wrong: {issue_count:,}", explanation["label_issues"][:limit]),
    ):
        print_message(f"\n{title}", "bold")
        if rows:
            show_rows(rows)
    if class_rows := explanation["per_class"]:
        print_message("\nBy class", "bold")
        show_rows(
            [{name.removeprefix("validation_"): row[name] for name in row} for row in class_rows]
        )
    for note in explanation["notes"]:
        print_message(f"Note: {note}")


def _resolve_model(
    client: Client, identifier: str, select_model: Callable[[Run], ServedModel]
) -> ServedModel:
    """Resolve a model id, or apply `select_model` to a run id."""
    return (
        client.get_model(identifier)
        if is_model_id(identifier)
        else select_model(client.get_run(identifier))
    )


def _get_champion(run: Run) -> ServedModel:
    try:
        return run.evaluation(wait=False).champion
    except Refused as error:
        if error.code != "sealed":
            raise
        suggestion = f"`heldout test {run.id}` spends the run's one test evaluation."
        raise ServiceError(
            f"Only a tested model can predict or be exported. {suggestion}"
        ) from None


def _output_table(
    model: ServedModel, resource: str, limit: int, out: Path | None, as_json: bool
) -> None:
    response = model.fetch(resource, format=_choose_format(out, as_json) if out else "json")
    if out:
        _write_file(out, response.content)
        print_warnings(parse_warnings(response))
    elif as_json:
        show_json(response.json())
    elif rows := response.json():
        columns = [name for name in rows[0] if not name.startswith("probability_")]
        show_rows([{name: row[name] for name in columns} for row in rows[:limit]])
        print_message(f"{min(limit, len(rows)):,} of {len(rows):,} rows, for model {model.id}.")
    else:
        print_message("The run has no validation rows.")


def _choose_format(out: Path | None, as_json: bool) -> Format:
    return "json" if as_json else FORMATS_BY_SUFFIX.get(out.suffix.lower() if out else "", "csv")


def _write_file(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    print_message(f"Saved {path}", error=True)
