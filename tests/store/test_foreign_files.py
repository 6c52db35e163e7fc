"""Heldout deletes and overwrites only its own files, and keeps them private."""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from heldout_core.errors import Conflict
from heldout_core.services import datasets, runs
from heldout_core.services.submission import submit_run
from heldout_core.store import backup
from heldout_core.store.backup import create_backup, restore_backup
from heldout_core.store.blobs import Blobs
from heldout_core.store.records import RunRecord
from heldout_core.studies.run_spec import RunSpec
from heldout_worker.cleanup import delete_orphaned_files
from tests import support
from tests.support import BASELINES, HELDOUT, drain_queue, open_backend, read_records

SPEC = RunSpec(dataset="iris", studies=BASELINES)
FOREIGN_PATHS = {
    "notes.txt",
    "datasets/customers.csv",
    "datasets/survey-2025/answers.csv",
    "datasets/iris/iris.csv",
    "datasets/0123456789abcdef/table.parquet",
    "runs/experiment1/checkpoint.pt",
    "runs/experiment1/sealed.safetensors",
    "runs/0123456789abcdef/models/best.safetensors",
    "ledger/2025.xlsx",
    "partial/download.zip",
}


@pytest.fixture(params=["directory", "s3"])
def store(request, tmp_path):
    is_s3 = request.param == "s3"
    url = request.getfixturevalue("s3").new_prefix() if is_s3 else str(tmp_path / "data")
    (blobs := Blobs(url)).create()
    blobs.url = url
    return blobs


@pytest.fixture
def permissive_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


def list_non_private_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.stat().st_size)
    return [path for path in files if path.stat().st_mode & 0o077]


def test_cleanup_deletion_and_backup_preserve_foreign_files(store, tmp_path):
    for path in FOREIGN_PATHS:
        store.write(path, b"user data")
    with open_backend(tmp_path / "home", artifacts_url=store.url) as backend:
        run_id = submit_run(backend, SPEC)
        drain_queue(backend)
        store.write(note_path := f"runs/{run_id}/notes.txt", b"user data")
        create_backup(backend, tmp_path / "backup.zip")
        runs.delete_run(backend, run_id)
        datasets.delete_dataset(backend, "iris", datasets.LOCAL_CALLER)
        delete_orphaned_files(backend, min_age_seconds=-600)
    remaining_paths = {
        path for path in store.list_files("") if not path.startswith("ledger/splits/")
    }
    assert remaining_paths == {*FOREIGN_PATHS, note_path, "service-id"}
    assert {store.read(path) for path in FOREIGN_PATHS} == {b"user data"}
    with zipfile.ZipFile(tmp_path / "backup.zip") as archive:
        assert b"user data" not in map(archive.read, archive.namelist())


def test_built_in_dataset_and_restore_refuse_to_overwrite_a_foreign_file(store, backend, tmp_path):
    submit_run(backend, SPEC)
    create_backup(backend, tmp_path / "backup.zip")
    store.write("datasets/iris/table.parquet", b"user data")
    with open_backend(tmp_path / "home", artifacts_url=store.url) as other_backend:
        with pytest.raises(Conflict, match=r"datasets/iris/table\.parquet"):
            restore_backup(other_backend, tmp_path / "backup.zip")
        with pytest.raises(Conflict, match=r"datasets/iris/table\.parquet"):
            submit_run(other_backend, SPEC)
    assert store.list_files("").keys() == {"datasets/iris/table.parquet", "service-id"}
    assert store.read("datasets/iris/table.parquet") == b"user data"


def test_store_with_runs_of_an_unknown_service_is_refused(store, tmp_path):
    store.write("runs/0123456789abcdef/sealed.safetensors", b"rows")
    with pytest.raises(Conflict, match="different service ids"):
        open_backend(tmp_path / "home", artifacts_url=store.url)


def test_backup_keeps_a_file_that_appears_at_its_target(backend, tmp_path, monkeypatch):
    target = tmp_path / "backup.zip"
    monkeypatch.setattr(backup, "_copy_files", lambda *_: target.write_text("user data"))
    with pytest.raises(Conflict, match="exists already"):
        create_backup(backend, target)
    assert target.read_text() == "user data"


def test_serve_refuses_to_overwrite_a_foreign_url_file(tmp_path):
    (shortcut := tmp_path / "service.url").write_text("[InternetShortcut]")
    command, environment = [HELDOUT, "serve", "--port", "0"], support.build_environment(tmp_path)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "service.url" in result.stderr) == (1, True)
    assert shortcut.read_text() == "[InternetShortcut]"


def test_files_in_an_existing_home_are_private(tmp_path, permissive_umask):
    (home := tmp_path / "home").mkdir(0o755)
    with open_backend(home) as backend:
        submit_run(backend, SPEC)
        drain_queue(backend)
        assert (home / "heldout.sqlite-wal").stat().st_size
        assert list_non_private_files(home) == []
    assert home.stat().st_mode & 0o777 == 0o755


def test_format_1_home_becomes_private_and_foreign_files_keep_their_mode(tmp_path):
    shutil.unpack_archive(support.ROOT / "tests/homes/format-1.tar.xz", tmp_path)
    (foreign_path := tmp_path / "home/artifacts/runs/notes.txt").write_text("user data")
    foreign_path.chmod(0o644)
    assert len(list_non_private_files(tmp_path / "home")) > 100
    with open_backend(tmp_path / "home"):
        assert list_non_private_files(tmp_path / "home") == [foreign_path]


@pytest.mark.parametrize("name", ["a?b", "a%20b", "a::b", "a#b;c", "[a]*", "a+b @é"])
def test_url_characters_in_a_path_are_literal(tmp_path, name, caplog):
    (root := tmp_path / "root").mkdir()
    with open_backend(home := root / name) as backend:
        run_id = submit_run(backend, SPEC)
        with backend.broker.celery.connection_for_read() as connection:
            assert connection.default_channel.basic_get("cpu") is not None
        create_backup(backend, home / "backup.zip")
        with open_backend(home / name) as restored:
            restore_backup(restored, home / "backup.zip")
            assert [run.id for run in read_records(restored, RunRecord)] == [run_id]
            assert restored.files.load_sealed_rows(run_id).labels.size
        runs.delete_run(backend, run_id)
    assert (list(root.iterdir()), caplog.records) == ([home], [])
    names = {path.name.removesuffix("-wal").removesuffix("-shm") for path in home.iterdir()}
    assert names == {
        "artifacts",
        "backup.zip",
        "broker.sqlite",
        "heldout.sqlite",
        "setup.lock",
        name,
    }
    assert list(Path(home, "artifacts", "runs").iterdir()) == []
