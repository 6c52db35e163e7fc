"""The leases and the stored outputs of external fits, without an API."""

import numpy as np
import pytest
from sqlalchemy import update

from heldout_core.access.accounts import LOCAL_CALLER, Caller, create_tokens
from heldout_core.arrays import strip_prefix
from heldout_core.errors import AlreadyEvaluated, Forbidden, InvalidInput, LeaseExpired
from heldout_core.models.external.messages import encode_message
from heldout_core.readers.options import ReadOptions
from heldout_core.scheduling import recovery
from heldout_core.services import datasets, external_jobs, runs, sharing
from heldout_core.services.submission import submit_run
from heldout_core.store.records import LookRecord, RunRecord, TaskRecord
from heldout_core.studies.run_spec import RunSpec
from tests.in_process import InProcessRun
from tests.support import (
    call_in_write_session,
    drain_queue,
    make_classification_frame,
    read_records,
)

MODEL = {"family": "external", "name": "Mine", "fingerprint": "0" * 16}
FIELDS = {"model": MODEL, "studies": [{"kind": "train"}]}


@pytest.fixture
def run(backend):
    return InProcessRun.from_frame(backend, make_classification_frame(), **FIELDS)


def claim_job(run):
    claim = external_jobs.claim_jobs(run.backend, run.id, 5)
    [job] = claim.header["jobs"]
    return job, strip_prefix("0", claim.arrays)


def complete_job(run, job, arrays, **changed_outputs):
    outputs = {part: np.full((len(arrays[f"{part}.indices"]), 3), 1 / 3) for part in job["parts"]}
    content = encode_message({"lease_id": job["lease_id"], "seconds": 1}, outputs | changed_outputs)
    external_jobs.complete_job(run.backend, run.id, content)


def expire_leases(backend):
    with backend.database.begin_write_session() as session:
        statement = update(TaskRecord).where(TaskRecord.lease_until.is_not(None))
        session.execute(statement.values(lease_until=1))
    call_in_write_session(backend, recovery.requeue_expired_tasks, 10)


def test_workers_leave_the_task_and_its_job_has_labels_of_training_rows_only(run):
    [task] = read_records(run.backend, TaskRecord)
    assert (task.queue, task.attempt) == ("external", 0)
    _, arrays = claim_job(run)
    assert arrays.keys() == {"labels", "train.indices", "scored.indices", "test.indices"}
    assert len(arrays["labels"]) == run.load_inputs().preparation["split"]["train"]
    assert not external_jobs.claim_jobs(run.backend, run.id, 5).header["jobs"]


def test_expired_lease_counts_no_failure_and_is_usable_until_the_next_claim(run):
    first = claim_job(run)
    for _ in range(4):
        expire_leases(run.backend)
        last = claim_job(run)
    lease_ids = [job["lease_id"] for job, _ in (first, last)]
    assert external_jobs.renew_leases(run.backend, run.id, lease_ids) == lease_ids[1:]
    with pytest.raises(LeaseExpired):
        complete_job(run, *first)
    expire_leases(run.backend)
    complete_job(run, *last)
    drain_queue(run.backend)
    assert run.load_summary("train").best.validation_loss == pytest.approx(np.log(3))
    assert not read_records(run.backend, LookRecord)

    assert run.evaluate()["rows"][0]["test_loss"] == pytest.approx(np.log(3))
    assert len(read_records(run.backend, LookRecord)) == 1
    with pytest.raises(AlreadyEvaluated):
        external_jobs.store_refit_outputs(run.backend, run.id, encode_message({}, {}))


def test_release_and_cancellation_end_a_lease(run):
    released = claim_job(run)
    external_jobs.release_leases(run.backend, run.id, [released[0]["lease_id"]])
    cancelled = claim_job(run)
    runs.cancel_run(run.backend, run.id)
    runs.resume_run(run.backend, run.id)
    for job in released, cancelled:
        with pytest.raises(LeaseExpired):
            complete_job(run, *job)
    complete_job(run, *claim_job(run))


@pytest.mark.parametrize(
    ("row", "message"),
    [([0.5, 0.5], "shape"), ([np.nan, 0.5, 0.5], "NaN"), ([2.0, -1.0, 0.0], "not probabilities")],
)
def test_invalid_outputs_are_refused_and_keep_the_lease(run, row, message):
    job, arrays = claim_job(run)
    with pytest.raises(InvalidInput, match=message):
        complete_job(run, job, arrays, test=np.tile(row, (len(arrays["test.indices"]), 1)))
    with pytest.raises(InvalidInput, match="safetensors"):
        external_jobs.complete_job(run.backend, run.id, b"{}")
    complete_job(run, job, arrays)


def test_share_that_withholds_test_features_refuses_the_run(backend):
    content = make_classification_frame().to_csv(index=False).encode()
    dataset_id = datasets.upload_dataset(backend, "t.csv", content, ReadOptions()).id
    create_tokens(backend.database, ["student"], False)
    spec, student = RunSpec(dataset=dataset_id, **FIELDS), Caller("student", is_admin=False)
    sharing.share_dataset(backend, dataset_id, sharing.ShareTerms(target="label"), LOCAL_CALLER)
    with pytest.raises(Forbidden, match="test_features"):
        submit_run(backend, spec, student)
    assert not read_records(backend, RunRecord)

    sharing.share_dataset(backend, dataset_id, sharing.ShareTerms(test_features=True), LOCAL_CALLER)
    run_id = submit_run(backend, spec, student)
    sharing.withdraw_share(backend, dataset_id)
    with pytest.raises(Forbidden, match="withdrawn"):
        external_jobs.claim_jobs(backend, run_id, 1)
