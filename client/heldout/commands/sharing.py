"""Administrator commands for shared datasets, the roster and competitions."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from heldout.commands.common import (
    AsJson,
    Read,
    Url,
    connect_client,
    parse_assignments,
    parse_upload_options,
)
from heldout.connection import Json
from heldout.display import print_message, show_file, show_json, show_rows
from heldout.sources import is_upload
from heldout_core.formatting import format_list

app = typer.Typer()

DatasetId = Annotated[str, typer.Argument(help="A data set's id, or a built-in name.")]
MAX_COLUMNS = 30


@app.command("share", rich_help_panel="Users")
def share_dataset(
    dataset: Annotated[
        str, typer.Argument(help="A data file, a data set's id or a built-in name.")
    ],
    target: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    task: Annotated[str | None, typer.Option(help="classification or regression.")] = None,
    max_looks: Annotated[
        int | None, typer.Option(min=0, help="Test evaluations for each user. At first 1.")
    ] = None,
    split: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A field of a spec's split. Can be repeated."),
    ] = None,
    user: Annotated[
        list[str] | None, typer.Option(help="Only with this user. Can be repeated.")
    ] = None,
    all_users: Annotated[bool, typer.Option("--all-users", help="Undo an earlier --user.")] = False,
    test_features: Annotated[
        bool | None,
        typer.Option(help="Hand out the rows, and the test rows without labels, for own models."),
    ] = None,
    column: Annotated[
        list[str] | None, typer.Option(help="Release only this feature. Can be repeated.")
    ] = None,
    hide_test_scores: Annotated[
        bool | None, typer.Option(help="Hide users' test scores until `heldout release`.")
    ] = None,
    read: Read = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Let users run on a data set with a fixed split, without ever seeing its test rows.

    When it is shared already, an option that is left out keeps its value.
    """
    if all_users and user:
        raise typer.BadParameter(
            "--all-users and --user are mutually exclusive.", param_hint="--all-users"
        )
    assignments, options = (
        parse_assignments(split, "--split", "test=0.2"),
        parse_upload_options(read),
    )
    split_fields = {name: None if value == "null" else value for name, value in assignments.items()}
    with connect_client(url) as client:

        def resolve_dataset_id(source: str) -> str:
            return str(client.upload(source, **options)["id"]) if is_upload(source) else source

        if test_source := split_fields.get("test_dataset"):
            split_fields["test_dataset"] = resolve_dataset_id(test_source)
        terms: Json = {"target": target, "task": task, "max_looks": max_looks}
        terms |= {"split": split_fields or None, "users": user or None}
        terms |= {"released_columns": column or None}
        terms |= {"test_features": test_features, "hide_test_scores": hide_test_scores}
        terms = {name: value for name, value in terms.items() if value is not None}
        shared_dataset = client.share(
            resolve_dataset_id(dataset), **terms, **({"users": None} if all_users else {})
        )
    if as_json:
        show_json(shared_dataset)
        return
    sizes = ", ".join(
        f"{row_count:,} {part}" for part, row_count in shared_dataset["share"]["sizes"].items()
    )
    user_names = ", ".join(shared_dataset["share"]["users"] or ["all users"])
    print_message(
        f"Shared with {user_names}, {shared_dataset['share']['max_looks']} look(s) each. Rows: "
        f"{sizes}."
    )
    if columns := shared_dataset["share"]["released_columns"]:
        verb = "download" if shared_dataset["share"]["test_features"] else "use"
        print_message(f"Users can {verb} these columns: {format_list(columns, MAX_COLUMNS)}.")
        used_names = {*columns, shared_dataset["share"]["target"]}
        names = (description["name"] for description in shared_dataset["columns"])
        if withheld_names := [name for name in names if name not in used_names]:
            print_message(f"Withheld: {format_list(withheld_names, MAX_COLUMNS)}.")
    if shared_dataset["share"]["hide_test_scores"]:
        print_message(f"Test scores are hidden until: heldout release {shared_dataset['id']}")
    print_message(f"Users start with: heldout run {shared_dataset['id']}")


@app.command("unshare", rich_help_panel="Users")
def unshare_dataset(
    dataset: DatasetId,
    url: Url = None,
) -> None:
    """Block new runs on a shared data set. Runs, looks and caps stay."""
    with connect_client(url) as client:
        client.unshare(dataset)
    print_message(f"{dataset} is no longer shared.")


@app.command("roster", rich_help_panel="Users")
def export_roster(
    dataset: Annotated[str | None, typer.Option(help="Only runs and looks on this.")] = None,
    every_look: Annotated[
        bool, typer.Option("--every-look", help="A row for each look, not only the latest.")
    ] = False,
    out: Annotated[Path | None, typer.Option(help="A file, in place of standard output.")] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Print a CSV of each user's runs, looks, champion and scores."""
    with connect_client(url) as client:
        content = client.fetch_roster("json" if as_json else "csv", dataset, every_look).content
        if out:
            out.write_bytes(content)
        else:
            show_file(content)


@app.command("leaderboard", rich_help_panel="Users")
def show_leaderboard(
    dataset: DatasetId,
    metric: Annotated[str, typer.Option(help="The test score to rank by.")] = "loss",
    out: Annotated[Path | None, typer.Option(help="Also save it as a CSV file.")] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Rank the users of a share by their latest test score, with ties where it may be noise."""
    with connect_client(url) as client:
        leaderboard = client.fetch_leaderboard("json", dataset, metric).json()
        if out:
            out.write_bytes(client.fetch_leaderboard("csv", dataset, metric).content)
    if as_json:
        show_json(leaderboard)
        return
    if not leaderboard["rows"]:
        print_message(f"{dataset} is shared with no user, and has no evaluation.")
        return
    columns = {"rank": "rank", "user": "user", metric: "score", "low": "score_low"}
    columns |= {"high": "score_high", "looks": "looks", "model": "model"}
    show_rows(
        [{header: row[name] for header, name in columns.items()} for row in leaderboard["rows"]]
    )
    print_message("A rank is 1 plus the number of users who are better by more than noise.")
    users_by_note = defaultdict(list)
    for row in leaderboard["rows"]:
        if row["note"]:
            users_by_note[row["note"]].append(row["user"])
    for note, users in users_by_note.items():
        print_message(f"{format_list(users)}: {note}")
    for note in leaderboard["notes"]:
        print_message(note)


@app.command("release", rich_help_panel="Users")
def release_scores(dataset: DatasetId, url: Url = None) -> None:
    """Show the users of a share the test scores that --hide-test-scores has hidden."""
    with connect_client(url) as client:
        users = client.release_scores(dataset)["still_hidden_from"]
    print_message(f"The test scores on {dataset} are released.")
    if users:
        print_message(f"Another share of these rows still hides them from {format_list(users)}.")


@app.command("reports", rich_help_panel="Users")
def save_reports(
    dataset: DatasetId,
    out: Annotated[Path, typer.Option(help="The zip file to write.")],
    every_run: Annotated[
        bool, typer.Option("--every-run", help="All runs, not only each user's latest.")
    ] = False,
    url: Url = None,
) -> None:
    """Save the reports of a share's users in one archive, each with its user's name."""
    with connect_client(url) as client:
        print_message(f"Reports: {client.save_reports(dataset, out, every_run)}")
