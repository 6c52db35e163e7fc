"""The database, file store and broker of one service."""

from contextlib import suppress

from filelock import FileLock
from sqlalchemy import select

from heldout_core.errors import Conflict, Unavailable
from heldout_core.settings import Settings
from heldout_core.store import layout
from heldout_core.store.blobs import Blobs
from heldout_core.store.broker import Broker
from heldout_core.store.database import Database
from heldout_core.store.files import FileStore
from heldout_core.store.permissions import PRIVATE_DIRECTORY
from heldout_core.store.records import ServiceRecord, generate_id
from heldout_core.store.sqlite import build_url

DATABASE_FILE = "heldout.sqlite"


class Backend:
    """Opening a backend creates or upgrades it, so processes can start in any order."""

    def __init__(self, settings: Settings, set_up: bool = True) -> None:
        """`set_up=False` is for a child process, whose parent has set the stores up."""
        self.settings = settings
        home = settings.home
        home.mkdir(mode=PRIVATE_DIRECTORY, parents=True, exist_ok=True)
        artifacts_url = settings.artifacts_url or str(home / "artifacts")
        try:
            self.database = Database(settings.database_url or build_url(home / DATABASE_FILE))
            self.files = FileStore(Blobs(artifacts_url, settings.spare_megabytes * 2**20))
        except ImportError as error:
            suggestion = "In a clone of Heldout, run: pip install '.[cluster]'"
            raise Unavailable(
                f"A database or file store driver is not installed ({error}). {suggestion}"
            ) from None
        self.broker = Broker(settings)
        if not set_up:
            return
        try:
            with FileLock(home / "setup.lock"):
                self.database.migrate()
                self._check_service_id()
                self._make_files_private()
                self.broker.declare_queues()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.broker.celery.close()
        self.database.engine.dispose()

    def _check_service_id(self) -> None:
        """Reject another database's file store, whose files the cleanup would delete."""
        with self.database.begin_write_session() as session:
            if not (service := session.scalar(select(ServiceRecord))):
                session.add(service := ServiceRecord(id=generate_id(), has_files=False))
        blobs, stored_id = self.files.blobs, None
        # List before reading the id: a concurrently starting machine writes the id before other
        # files.
        is_in_use = service.has_files or bool(layout.list_all_owned_files(blobs))
        with suppress(FileNotFoundError):
            stored_id = blobs.read(layout.SERVICE_ID_FILE)
        if stored_id != service.id.encode() and (stored_id is not None or is_in_use):
            raise Conflict(
                "The database and the file store have different service ids. Give every machine "
                "the same HELDOUT_DATABASE_URL and HELDOUT_ARTIFACTS_URL. To move a service to "
                "other stores, use `heldout backup` and `heldout restore`."
            )
        if not service.has_files:
            blobs.create()
            blobs.write(layout.SERVICE_ID_FILE, service.id.encode())
            with self.database.begin_write_session() as session:
                session.get_one(ServiceRecord, service.id).has_files = True

    def _make_files_private(self) -> None:
        """Format 1 left the mode to the umask. The id file changes last, so this runs once."""
        if not (blobs := self.files.blobs).is_private(layout.SERVICE_ID_FILE):
            blobs.make_private([*layout.list_all_owned_files(blobs), layout.SERVICE_ID_FILE])
