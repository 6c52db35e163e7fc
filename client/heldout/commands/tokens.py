"""The token commands. They access the database directly, so they need no token."""

import csv
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from heldout.commands.common import AsJson, exit_on_error
from heldout.commands.home import open_backend
from heldout.display import print_message, show_json, show_rows

app = typer.Typer(
    help="Create, list and revoke tokens, on the service's machine.", no_args_is_help=True
)


@app.command("create")
def create_token(
    name: Annotated[str, typer.Argument(help="The user. A known name keeps its data and runs.")],
    admin: Annotated[bool, typer.Option("--admin", help="Sees all, and can share.")] = False,
) -> None:
    """Print a new token. From the first one on, the service needs a token for every call."""
    print(_create_tokens([name], admin)[name])


@app.command("create-class")
def create_class_tokens(
    names: Annotated[
        Path | None, typer.Argument(help="A text file with one user's name on each line.")
    ] = None,
    count: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="Or else this many numbered names.")
    ] = None,
    prefix: Annotated[str, typer.Option(help="The start of numbered names.")] = "student",
) -> None:
    """Create a token for each of many users, and print them as CSV."""
    if names and not count:
        with exit_on_error():
            users = [*filter(None, map(str.strip, names.read_text("utf-8-sig").splitlines()))]
        if not users:
            raise typer.BadParameter(f"The file has no names: {names}", param_hint="NAMES")
    elif count and not names:
        users = [f"{prefix}{number:0{len(str(count))}}" for number in range(1, count + 1)]
    else:
        raise typer.BadParameter("Give either a file of names or --count.")
    rows = _create_tokens(users, admin=False).items()
    csv.writer(sys.stdout, lineterminator="\n").writerows([("user", "token"), *rows])


@app.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the tokens by id. The tokens themselves are not stored."""
    with open_backend() as backend:
        from heldout_core.access import accounts

        rows = [
            {"id": token.id, "user": token.owner, "role": "admin" if token.is_admin else "user"}
            | {
                "created_at": _format_timestamp(token.created_at),
                "revoked_at": _format_timestamp(token.revoked_at),
            }
            for token in accounts.list_tokens(backend.database)
        ]
    if as_json:
        show_json(rows)
    elif rows:
        show_rows(rows)
    else:
        print_message("There are no tokens.")


@app.command("revoke")
def revoke_tokens(
    token_ids_or_users: Annotated[
        list[str], typer.Argument(metavar="USER_OR_ID...", help="A user loses all their tokens.")
    ],
) -> None:
    """Revoke tokens at once. The users' data and runs stay."""
    with open_backend() as backend:
        from heldout_core.access import accounts

        print_message(
            f"Revoked {accounts.revoke_tokens(backend.database, token_ids_or_users)} token(s)."
        )
        if all(token.revoked_at for token in accounts.list_tokens(backend.database)):
            print_message("No token is left, so nobody can use the service until you create one.")


@app.command("disable")
def disable_authentication(
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Delete every token. The service then accepts only loopback requests, without a token."""
    if not yes:
        typer.confirm("Anyone on this machine will see every user's data. Continue?", abort=True)
    with open_backend() as backend:
        from heldout_core.access import accounts

        accounts.delete_all_tokens(backend.database)
    print_message("The service has no tokens now, and answers only on loopback.")


def _create_tokens(names: list[str], admin: bool) -> dict[str, str]:
    with open_backend() as backend:
        from heldout_core.access import accounts

        tokens = accounts.create_tokens(backend.database, names, admin)
    print_message(
        f"Made {len(tokens)} token(s). Keep them now: they cannot be shown again.", error=True
    )
    return tokens


def _format_timestamp(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None
