"""A home or a backup from a later release is refused."""

import sqlite3
import zipfile
from contextlib import closing

import pytest

from heldout_core.errors import HeldoutError
from heldout_core.store.backend import DATABASE_FILE
from heldout_core.store.backup import restore_backup
from tests import support

EXPECTED_MESSAGE = r"from a newer Heldout: it has format 9999, .* up to 0\d{3}\. Upgrade"


def test_newer_home_and_backup_are_refused(backend, tmp_path):
    with support.open_backend(newer_home := tmp_path / "newer"):
        pass
    with closing(sqlite3.connect(newer_home / DATABASE_FILE, autocommit=True)) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(HeldoutError, match=EXPECTED_MESSAGE):
        support.open_backend(newer_home)
    with zipfile.ZipFile(backup := tmp_path / "backup.zip", "w") as archive:
        archive.write(newer_home / DATABASE_FILE, DATABASE_FILE)
    with pytest.raises(HeldoutError, match=EXPECTED_MESSAGE):
        restore_backup(backend, backup)
