"""Shared options, service discovery and error handling for the commands."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any

import typer

from heldout import launcher
from heldout.client import Client
from heldout.display import print_message
from heldout.errors import ServiceError
from heldout_core.errors import HeldoutError

FAILED, INTERRUPTED = 1, 130

RunId = Annotated[str, typer.Argument(help="The run's id, as `heldout list` shows it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Url = Annotated[
    str | None,
    typer.Option(envvar="HELDOUT_URL", help="A service to use. By default this machine's own."),
]
Read = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE",
        help="How to read the file, where detection is wrong: delimiter, header, sheet, member, "
        "encoding, decimal, date_order, missing or types. Can be repeated.",
    ),
]
Parent = Annotated[
    str | None, typer.Option(help="The data set that the file is an edit of, whose split it keeps.")
]
MaxLooks = Annotated[int | None, typer.Option(min=0, help="Cap this table's test evaluations.")]


def is_model_id(identifier: str) -> bool:
    """A model id has the form RUN_ID-KEY."""
    return "-" in identifier


def parse_upload_options(read: list[str] | None, **extra_options: str | int | None) -> Any:
    explicit_options = {name: value for name, value in extra_options.items() if value is not None}
    return parse_assignments(read, "--read", "sheet=2024") | explicit_options


def parse_assignments(assignments: list[str] | None, option: str, example: str) -> dict[str, Any]:
    pairs = [assignment.partition("=") for assignment in assignments or ()]
    if not all(separator for _, separator, _ in pairs):
        raise typer.BadParameter(f"Write NAME=VALUE, such as {example}.", param_hint=option)
    return {name: value for name, _, value in pairs}


@contextmanager
def connect_client(url: str | None, workers: bool = False) -> Iterator[Client]:
    """Connect to the running service, or else start a temporary one for this command."""
    with exit_on_error(), ExitStack() as stack:
        url = url or launcher.find_service_url()
        if not url:
            start_service = launcher.start_local_service if workers else launcher.start_local_api
            url = stack.enter_context(start_service())
        yield stack.enter_context(Client(url))


def require_running_service(url: str | None) -> str:
    if service_url := url or launcher.find_service_url():
        return service_url
    raise ServiceError("--no-wait needs a running service. Start `heldout serve` first.")


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        # Raised when piping to `head`, for example. Typer exits silently on it.
        raise
    except (ServiceError, HeldoutError, OSError, ValueError) as error:
        print_message(f"Error: {error}", error=True)
        raise typer.Exit(FAILED) from None
