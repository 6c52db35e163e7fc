"""Rows that the users of a share have seen are never their test rows afterwards."""

import numpy as np
import pytest
from sqlalchemy import update

from heldout_core.access.accounts import Caller, create_tokens
from heldout_core.errors import Conflict
from heldout_core.readers.options import ReadOptions
from heldout_core.services import datasets, runs, sharing
from heldout_core.services.evaluations import EvaluationRequest, request_evaluation
from heldout_core.services.feature_tables import load_feature_tables
from heldout_core.services.submission import submit_run
from heldout_core.store.records import ShareRecord, SplitRecord
from heldout_core.studies.run_spec import RunSpec
from tests import support
from tests.access.multi_user_service import LINEAR_STUDIES

TEACHER, ASSISTANT = Caller("teacher", is_admin=True), Caller("assistant", is_admin=True)
FRAME = support.make_classification_frame(200).round(4).assign(other=["x", "y", "y", "y"] * 50)
EDITS = {
    "same": lambda frame: frame,
    "reordered": lambda frame: frame[::-1],
    "rows removed": lambda frame: frame[40:],
    "column removed": lambda frame: frame.drop(columns="d"),
}


class SharingService:
    def __init__(self, backend):
        self.backend = backend
        create_tokens(backend.database, ["teacher", "assistant"], is_admin=True)
        create_tokens(backend.database, ["alice", "bob"])

    def upload(self, frame, administrator=TEACHER):
        content = frame.to_csv(index=False).encode()
        return datasets.upload_dataset(
            self.backend, "t.csv", content, ReadOptions(), caller=administrator
        ).id

    def share(self, frame, administrator=TEACHER, **terms):
        dataset_id = self.upload(frame, administrator)
        share_terms = sharing.ShareTerms(**{"target": "label"} | terms)
        sharing.share_dataset(self.backend, dataset_id, share_terms, administrator)
        return dataset_id

    def submit(self, dataset_id, user="alice"):
        spec = RunSpec(dataset=dataset_id, features=["a"], studies=LINEAR_STUDIES)
        return submit_run(self.backend, spec, Caller(user))

    def load_values(self, run_id):
        """Return column `a` of the run's unsealed rows and of its test rows, as sets."""
        files = self.backend.files
        parts = files.load_unsealed_rows(run_id), files.load_sealed_rows(run_id)
        return [set(part.values[:, 0]) for part in parts]

    def withdraw_after_run(self, dataset_id):
        """Return the values of a run on the share, and delete all but the ledgers."""
        values = self.load_values(run_id := self.submit(dataset_id))
        runs.delete_run(self.backend, run_id)
        sharing.withdraw_share(self.backend, dataset_id)
        return values

    def convert_splits_to_format_1(self):
        with self.backend.database.begin_write_session() as session:
            session.execute(update(SplitRecord).values(dependence_check=None))


@pytest.fixture
def service(backend):
    return SharingService(backend)


@pytest.mark.parametrize("has_format_1_run", [True, False])
@pytest.mark.parametrize("terms", [{}, {"split": {"test": 0.15}}])
def test_format_1_share_of_dependent_rows_keeps_its_test_rows(service, has_format_1_run, terms):
    frame = support.make_subject_frame()
    # Format 1 had no dependence check, and shuffled this table.
    dataset_id = service.share(frame, split={"adjacent_rows": "independent", "group": None})
    values = service.withdraw_after_run(dataset_id)
    if has_format_1_run:
        service.convert_splits_to_format_1()
    assert service.load_values(service.submit(service.share(frame, **terms))) == values


def test_split_in_file_order_is_kept_for_a_reordered_upload(service):
    frame = support.make_subject_frame()
    values = service.withdraw_after_run(service.share(frame))
    assert values[1] == set(frame.a[-90:])
    assert service.load_values(service.submit(service.share(frame[::-1]))) == values


@pytest.mark.parametrize("administrator", [TEACHER, ASSISTANT], ids=["teacher", "assistant"])
@pytest.mark.parametrize("edit", EDITS)
def test_edited_table_seals_no_seen_row(service, administrator, edit):
    seen, test = service.withdraw_after_run(service.share(FRAME, split={"seed": 1}))
    frame = EDITS[edit](FRAME)
    with pytest.raises(Conflict, match="User 'alice' has seen"):
        service.share(frame, administrator, split={"seed": 2})
    new_test = service.load_values(service.submit(service.share(frame, administrator)))[1]
    assert new_test == test & set(frame.a)
    assert new_test.isdisjoint(seen)


def test_other_target_keeps_the_test_rows_after_the_upload_is_deleted(service):
    values = service.withdraw_after_run(dataset_id := service.share(FRAME))
    datasets.delete_dataset(service.backend, dataset_id, TEACHER)
    assert service.load_values(service.submit(service.share(FRAME, target="other"))) == values


def test_seen_rows_cannot_become_a_test_dataset(service):
    service.withdraw_after_run(service.share(FRAME))
    split = {"test_dataset": service.upload(FRAME[:100])}
    with pytest.raises(Conflict, match="has seen"):
        service.share(
            support.make_classification_frame(seed=1).assign(other="x"),
            split=split,
        )


def test_new_test_dataset_may_equal_training_rows_by_chance(service):
    cells = np.random.default_rng(0).integers(0, 2, (200, 7))
    frame = FRAME.assign(**dict(zip(FRAME.columns, cells.T, strict=True)))
    service.withdraw_after_run(service.share(frame[:150]))
    dataset_id = service.share(frame[:150], split={"test_dataset": service.upload(frame[150:])})
    [share] = support.read_records(service.backend, ShareRecord, dataset_id=dataset_id)
    assert share.sizes["test"] == 50


def test_new_split_is_allowed_only_for_users_who_have_not_seen_its_test_rows(service):
    sharing.withdraw_share(service.backend, service.share(FRAME, split={"seed": 3}))
    seen, _ = service.withdraw_after_run(service.share(FRAME))
    dataset_id = service.share(FRAME, split={"seed": 2}, users=["bob"])
    assert service.load_values(service.submit(dataset_id, "bob"))[1] & seen
    with pytest.raises(Conflict, match="User 'alice' has seen"):
        sharing.share_dataset(service.backend, dataset_id, sharing.ShareTerms(users=None), TEACHER)


@pytest.mark.parametrize("is_format_1", [False, True])
def test_run_is_not_evaluated_on_rows_that_a_later_share_has_unsealed(service, is_format_1):
    run_id = service.submit(dataset_id := service.share(FRAME))
    support.drain_queue(service.backend)
    sharing.withdraw_share(service.backend, dataset_id)
    test_frame = support.make_classification_frame(50, seed=1).assign(other="x")
    service.submit(service.share(FRAME, split={"test_dataset": service.upload(test_frame)}))
    if is_format_1:
        service.convert_splits_to_format_1()
        assert request_evaluation(service.backend, run_id, EvaluationRequest()).state == "queued"
        return
    with pytest.raises(Conflict, match="30 of its test rows"):
        request_evaluation(service.backend, run_id, EvaluationRequest())


def test_column_that_was_handed_out_cannot_become_the_target(service):
    frame = FRAME.assign(part=["train"] * 150 + ["test"] * 50)
    split = {"column": "part"}
    run_id = service.submit(dataset_id := service.share(frame, split=split, test_features=True))
    with pytest.raises(Conflict, match="test labels as the other's features"):
        service.share(frame, target="other", split=split)
    load_feature_tables(service.backend, run_id)
    sharing.withdraw_share(service.backend, dataset_id)
    with pytest.raises(Conflict, match="has seen 50 of the 50 test rows"):
        service.share(frame, target="other", split=split)
    support.drain_queue(service.backend)
    assert request_evaluation(service.backend, run_id, EvaluationRequest()).state == "queued"
