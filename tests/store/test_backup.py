import subprocess
import zipfile

import pytest

from heldout_core.errors import Conflict, InvalidInput
from heldout_core.scheduling import leases
from heldout_core.services import datasets, models, runs
from heldout_core.services.evaluations import EvaluationRequest, request_evaluation
from heldout_core.services.submission import submit_run
from heldout_core.store.backup import create_backup, restore_backup
from heldout_core.store.records import (
    DatasetRecord,
    EvaluationRecord,
    FitRecord,
    LookRecord,
    RunRecord,
    StudyRecord,
    TaskRecord,
)
from heldout_core.studies.run_spec import RunSpec
from tests.support import (
    BASELINES,
    HELDOUT,
    build_environment,
    call_in_write_session,
    drain_queue,
    open_backend,
    read_records,
)

SPEC = RunSpec(dataset="iris", studies=BASELINES)


def evaluate_run(backend, run_id):
    request_evaluation(backend, run_id, EvaluationRequest())
    drain_queue(backend)
    return read_records(backend, EvaluationRecord, run_id=run_id)[0]


def test_backup_with_running_task_round_trips_through_postgresql_and_s3(
    backend, postgres, s3, tmp_path
):
    finished_run_id = submit_run(backend, SPEC)
    drain_queue(backend)
    first_evaluation = evaluate_run(backend, finished_run_id)
    unfinished_run_id = submit_run(backend, SPEC)
    call_in_write_session(backend, leases.claim_task, read_records(backend, TaskRecord)[0].id, 3600)
    assert create_backup(backend, tmp_path / "1.zip") == "2 run(s) and 1 data set(s)"
    assert (tmp_path / "1.zip").stat().st_mode & 0o077 == 0
    store_urls = {"database_url": postgres.new_database(), "artifacts_url": s3.new_prefix()}
    with open_backend(tmp_path / "cluster", **store_urls) as cluster:
        restore_backup(cluster, tmp_path / "1.zip")
        drain_queue(cluster)
        assert evaluate_run(cluster, unfinished_run_id).result["prior_looks"] == 1
        create_backup(cluster, tmp_path / "2.zip")
    with open_backend(tmp_path / "again") as restored:
        restore_backup(restored, tmp_path / "2.zip")
        assert (
            read_records(restored, EvaluationRecord, run_id=finished_run_id)[0].result
            == first_evaluation.result
        )
        assert [look.run_id for look in read_records(restored, LookRecord)] == [
            finished_run_id,
            unfinished_run_id,
        ]
        champion = models.check_tested(restored, first_evaluation.finalists[0])
        assert restored.files.load_export(*champion) == backend.files.load_export(*champion)
        with pytest.raises(Conflict, match="has data already"):
            restore_backup(restored, tmp_path / "1.zip")


def test_changes_during_backup_leave_no_record_without_files(backend, tmp_path, monkeypatch):
    kept_run_id, deleted_run_id = submit_run(backend, SPEC), submit_run(backend, SPEC)
    drain_queue(backend)
    model_id = next(iter(call_in_write_session(backend, models.load_finished_fits, kept_run_id)))
    original_list_files = backend.files.blobs.list_files

    def modify_then_list_files(path):
        monkeypatch.undo()
        runs.delete_run(backend, deleted_run_id)
        models.delete_model(backend, model_id)
        submit_run(backend, SPEC)
        datasets.delete_dataset(backend, "iris", datasets.LOCAL_CALLER)
        return original_list_files(path)

    monkeypatch.setattr(backend.files.blobs, "list_files", modify_then_list_files)
    create_backup(backend, tmp_path / "b.zip")
    with open_backend(tmp_path / "new") as restored:
        restore_backup(restored, tmp_path / "b.zip")
        assert [run.id for run in read_records(restored, RunRecord)] == [kept_run_id]
        assert [study.run_id for study in read_records(restored, StudyRecord)] == [kept_run_id]
        assert read_records(restored, DatasetRecord) == []
        assert [
            bool(restored.files.load_model(kept_run_id, fit.key))
            for fit in read_records(restored, FitRecord, deleted=False)
        ] == [
            True,
            True,
        ]


@pytest.mark.parametrize("fault", ["cut", "flipped", "stray path", "no database"])
def test_damaged_backup_restores_nothing(backend, tmp_path, fault):
    submit_run(backend, SPEC)
    create_backup(backend, file := tmp_path / "b.zip")
    content = file.read_bytes()
    if fault in ("cut", "flipped"):
        flipped = content[:300] + bytes([content[300] ^ 1]) + content[301:]
        file.write_bytes(content[:-100] if fault == "cut" else flipped)
    else:
        with zipfile.ZipFile(file, "a" if fault == "stray path" else "w") as archive:
            archive.writestr("artifacts/runs/../../stray", "x")
    with open_backend(tmp_path / "new") as restored:
        with pytest.raises(InvalidInput, match="damaged"):
            restore_backup(restored, file)
        assert read_records(restored, RunRecord) == []
        assert not list(tmp_path.rglob("stray"))
        file.write_bytes(content)
        assert restore_backup(restored, file) == "1 run(s) and 1 data set(s)"


def test_backup_and_restore_commands_report_result_or_error(backend, tmp_path):
    def run_command(command, home, **settings):
        env = build_environment(home, **settings)
        result = subprocess.run([HELDOUT, command, file], env=env, capture_output=True, text=True)
        return result.returncode, " ".join((result.stdout + result.stderr).split())

    file = tmp_path / "b.zip"
    submit_run(backend, SPEC)
    assert run_command("backup", tmp_path)[1].startswith("Saved 1 run(s)")
    assert run_command("restore", tmp_path / "new")[1].startswith("Restored 1 run(s)")
    status, message = run_command(
        "backup", tmp_path, database_url="mysql://user:secret@127.0.0.1/d"
    )
    assert (status, "secret" in message) == (1, False)
    assert message.startswith("Error: HELDOUT_DATABASE_URL: Write postgresql://")
    with pytest.raises(Conflict, match="exists already"):
        create_backup(backend, file)
