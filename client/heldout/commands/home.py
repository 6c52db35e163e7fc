"""The commands that work on a service's stores directly, whether or not it is running."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from heldout.commands.common import exit_on_error
from heldout.display import print_message
from heldout.errors import ServiceError
from heldout.launcher import require_full_install
from heldout_core.errors import HeldoutError

if TYPE_CHECKING:
    from heldout_core.settings import Settings
    from heldout_core.store.backend import Backend

app = typer.Typer()


@app.command("backup", rich_help_panel="The service")
def back_up_service(
    file: Annotated[Path, typer.Argument(dir_okay=False, help="The zip file to create.")],
) -> None:
    """Copy the database and all files into one file. The service can keep running."""
    with load_settings() as settings:
        from heldout_core.store.backend import DATABASE_FILE, Backend
        from heldout_core.store.backup import create_backup

        if not settings.database_url and not (settings.home / DATABASE_FILE).exists():
            raise ServiceError(f"There is nothing to back up in {settings.home}. Set HELDOUT_HOME.")
        with closing(Backend(settings)) as backend:
            print_message(f"Saved {create_backup(backend, file)} to {file}")


@app.command("restore", rich_help_panel="The service")
def restore_service(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A backup.")],
) -> None:
    """Restore a backup into a new home, or into an empty database and file store."""
    with open_backend() as backend:
        from heldout_core.store.backup import restore_backup

        print_message(
            f"Restored {restore_backup(backend, file)}. `heldout serve` starts the service."
        )


@contextmanager
def open_backend() -> Iterator[Backend]:
    with load_settings() as settings:
        from heldout_core.store.backend import Backend

        with closing(Backend(settings)) as backend:
            yield backend


@contextmanager
def load_settings() -> Iterator[Settings]:
    """Load the settings and configure logging.

    An invalid setting or a store error exits with status 1.
    """
    with exit_on_error():
        require_full_install()
    from pydantic import ValidationError

    from heldout_core import logs
    from heldout_core.settings import Settings
    from heldout_core.store.outages import Outage, format_with_cause

    with exit_on_error():
        try:
            settings = Settings()
        except ValidationError as error:
            first_error = error.errors()[0]
            message = first_error["msg"].removeprefix("Value error, ")
            raise ServiceError(
                f"HELDOUT_{str(first_error['loc'][0]).upper()}: {message}."
            ) from None
        logs.configure_logging(settings)
        try:
            yield settings
        except HeldoutError as error:
            detail = format_with_cause(error) if isinstance(error, Outage) else str(error)
            raise ServiceError(detail) from None
