import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event, inspect, select

from heldout_core.errors import Conflict, InvalidInput
from heldout_core.store.outages import Outage
from heldout_core.store.records import DatasetRecord, LedgerRecord, Record
from tests.support import call_in_write_session, open_backend, read_records


@pytest.fixture
def backend(any_backend):
    return any_backend


def add_dataset(session, name, reading):
    session.merge(LedgerRecord(id="l"))
    session.flush()
    fields = {"rows": 1, "columns": [], "fingerprint": "", "ledger_id": "l"}
    session.add(DatasetRecord(id=name, name=name, reading=reading, **fields))


def test_migrations_match_orm_schema_with_named_constraints(backend):
    with backend.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Record.metadata) == []
        inspector = inspect(connection)
        for name in Record.metadata.tables:
            assert inspector.get_pk_constraint(name)["name"] == f"pk_{name}"
            assert all(key["name"] for key in inspector.get_foreign_keys(name))


def test_concurrent_read_modify_write_loses_no_update(backend):
    with backend.database.begin_write_session() as session:
        session.add(LedgerRecord(id="d", max_looks=0))

    def increment_max_looks(_):
        with backend.database.begin_write_session() as session:
            session.get_one(LedgerRecord, "d").max_looks += 1

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(increment_max_looks, range(100)))
    with backend.database.begin_read_session() as session:
        assert session.get_one(LedgerRecord, "d").max_looks == 100


def test_read_session_has_snapshot_isolation(backend):
    with backend.database.begin_read_session() as session:
        assert session.scalars(select(DatasetRecord)).all() == []
        call_in_write_session(backend, add_dataset, "later", None)
        assert session.scalars(select(DatasetRecord)).all() == []


def test_nul_characters_and_non_finite_numbers_can_be_stored_and_queried(backend):
    texts = {"a\0b": "\0", "escape": "\\u0000 \\\0 é😀", "sheet": "x\0y"}
    call_in_write_session(
        backend, add_dataset, "nul\0", texts | {"loss": [float("nan"), float("-inf"), 1e308]}
    )
    [record] = read_records(backend, DatasetRecord, name="nul\0")
    assert record.reading == texts | {"loss": [None, None, 1e308]}
    prefix_condition = DatasetRecord.reading["sheet"].as_string().startswith("x")
    assert call_in_write_session(
        backend,
        lambda session: session.scalars(select(DatasetRecord).where(prefix_condition)).all(),
    )


def test_postgresql_integer_overflow_raises_invalid_input(postgres, tmp_path):
    with (
        open_backend(tmp_path, database_url=postgres.new_database()) as backend,
        pytest.raises(InvalidInput, match="too large"),
    ):
        call_in_write_session(
            backend, lambda session: session.add(LedgerRecord(id="l", max_looks=2**31))
        )


def test_concurrent_processes_migrate_once(postgres, tmp_path):
    url, program = postgres.new_database(), "import sys; from heldout_core.store.database import *"
    program += "; d = Database(sys.argv[1]); print(flush=True); input(); d.migrate()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", program, url], **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda process: process.communicate(b"\n"), processes))
    assert [process.returncode for process in processes] == [0, 0, 0]


def test_full_sqlite_disk_raises_outage_and_rolls_back(tmp_path):
    with open_backend(tmp_path) as backend:
        engine = backend.database.engine
        engine.dispose()
        # At max_page_count, SQLite raises the same error as on a full disk.
        event.listen(engine, "connect", lambda db, _: db.execute("PRAGMA max_page_count=200"))
        with pytest.raises(Outage, match="disk is full"):
            call_in_write_session(backend, add_dataset, "large", {"text": "x" * 2**20})
        assert read_records(backend, LedgerRecord) == []
        call_in_write_session(backend, add_dataset, "small", None)


def test_deleting_rows_shrinks_sqlite_file(tmp_path):
    with open_backend(tmp_path) as backend:
        call_in_write_session(backend, add_dataset, "large", {"text": "x" * 2**23})
        call_in_write_session(
            backend, lambda session: session.delete(session.get(DatasetRecord, "large"))
        )
    assert sum(file.stat().st_size for file in tmp_path.glob("heldout.sqlite*")) < 2**20


def test_artifacts_of_another_database_are_rejected(backend, tmp_path):
    same_database = {"database_url": backend.database.engine.url.render_as_string(False)}
    for mismatched_settings in same_database, {"artifacts_url": str(tmp_path / "artifacts")}:
        with pytest.raises(Conflict, match="different service ids"):
            open_backend(tmp_path / "other", **mismatched_settings)
